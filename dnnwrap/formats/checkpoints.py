"""Checkpoints as mappings that read a tensor only when it is asked for, and run no code."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dnnwrap import settings
from dnnwrap.errors import Error, InputError

_USUAL_FILE = "model.safetensors"
_HUB_SOURCE = re.compile(r"hf:([^/@]+/[^/@]+)(?:/([^@]+))?(?:@(.+))?")
_PYTORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


class _Checkpoint(Mapping[str, Any]):
    def __init__(self, path: Path, keys: Collection[str], read: Callable[[str], Any]) -> None:
        self._path = path
        self._keys = dict.fromkeys(keys)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        with _reading(self._path):
            return self._read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def open_checkpoint(owner: ExitStack, source: object) -> Mapping[str, Any]:
    """A mapping of arrays, a file, a folder or "hf:org/repo"."""
    if isinstance(source, Mapping):
        return source
    if isinstance(source, str) and source.startswith("hf:"):
        return _open_file(owner, _download(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "weights must be a mapping of arrays, a file, a folder, 'hf:org/repo' or 'random', "
            f"not {type(source).__name__}."
        )
    path = settings.parse_path("weights", source)
    with _reading(path):
        return _open_file(owner, _file_in(path) if path.is_dir() else path)


def _file_in(folder: Path) -> Path:
    if (folder / _USUAL_FILE).exists():
        return folder / _USUAL_FILE
    found = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".npz"))
    if len(found) != 1:
        raise InputError(
            f"{folder} holds {len(found)} .safetensors or .npz files, and no {_USUAL_FILE}. "
            "Name the file to use."
        )
    return found[0]


def _open_file(owner: ExitStack, path: Path) -> Mapping[str, Any]:
    with _reading(path):
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\3\4"
        if path.suffix.lower() in _PYTORCH_SUFFIXES:
            raise InputError(
                f"{path} is a PyTorch checkpoint, which dnnwrap does not read. Pass the state dict "
                "that torch.load(path, weights_only=True) gives, or save it as safetensors."
            )
        if is_zip:
            archive = np.load(owner.enter_context(path.open("rb")), allow_pickle=False)
            return _Checkpoint(path, archive.files, archive.__getitem__)
        from safetensors import safe_open

        tensors = owner.enter_context(safe_open(path, framework="np"))
        return _Checkpoint(path, tensors.keys(), tensors.get_tensor)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise InputError(f"cannot read the weights {path}: {error.strerror or error}.") from None
    except Exception as error:  # a damaged header can raise almost anything
        raise InputError(f"{path} is not a sound safetensors or npz file: {error}") from None


def _download(source: str) -> Path:
    match = _HUB_SOURCE.fullmatch(source)
    if not match:
        raise InputError(f"{source!r} must have the form hf:org/repo[/file][@revision].")
    from huggingface_hub import hf_hub_download

    repo, file, revision = match.groups()
    try:
        return Path(hf_hub_download(repo, file or _USUAL_FILE, revision=revision))
    except Exception as error:  # the hub lets its HTTP library's errors through
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot get {file or _USUAL_FILE} from {source}: {cause} Check the name and the "
            "network, or pass weights from a file."
        ) from error
