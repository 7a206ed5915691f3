"""Which file of a model's folder is its checkpoint."""

import re
from pathlib import Path

from dnnwrap.base import checks
from dnnwrap.io.faults import FileFault

USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "final.pt",
    "avg_model.pt",
    "model_weights.ckpt",
)
_INDEX = ".index.json"
_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".nemo", ".npz", _INDEX)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")


def checkpoint_in(folder: Path) -> Path:
    names = {path.name for path in folder.iterdir() if not path.is_dir()}
    for name in USUAL_NAMES:
        if name in names:
            return folder / name
    found = sorted(name for name in names if _is_checkpoint(name, names))
    if not found:
        raise FileFault(
            f"holds no checkpoint: no file's name ends in {', '.join(_ENDINGS)}. "
            "Name the file to use."
        )
    if len(found) > 1:
        raise FileFault(
            f"holds {len(found)} checkpoints: {checks.listing(found, most=20)}. "
            "Name the file to use."
        )
    return folder / found[0]


def _is_checkpoint(name: str, names: set[str]) -> bool:
    is_shard = _SHARD_NUMBER.sub("", name) + _INDEX in names
    return name.lower().endswith(_ENDINGS) and not name.startswith(".") and not is_shard
