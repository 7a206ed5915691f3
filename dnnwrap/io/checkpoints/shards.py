"""A checkpoint in several files, with an index that says which holds each key."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

from dnnwrap.base.errors import InputError
from dnnwrap.io import texts
from dnnwrap.io.checkpoints.files import open_file
from dnnwrap.io.checkpoints.lazy import Checkpoint
from dnnwrap.io.faults import FileFault, reading

MAX_INDEX_BYTES = 64 << 20

FindShard = Callable[[str], Path]  # from a name in the index to a file, which it may download


def open_file_or_index(owner: ExitStack, path: Path, find_shard: FindShard) -> Checkpoint:
    if path.suffix.lower() != ".json":
        return open_file(owner, path)
    with reading(path):
        shard_names = _read_index(path)

    @cache
    def open_shard(name: str) -> Checkpoint:
        file = find_shard(name)
        if not file.exists():
            raise InputError(f"{path} names the shard {file}, which is missing. Download it too.")
        return open_file(owner, file)

    def read(key: str) -> Any:
        shard = open_shard(shard_names[key])
        if key not in shard:
            raise FileFault(
                f"is not in its shard, {shard_names[key]}. "
                "Take the index and the shards from the same version of the model."
            )
        return shard[key]

    return Checkpoint(path, {key: partial(read, key) for key in shard_names})


def _read_index(path: Path) -> dict[str, str]:
    index = texts.parse_json(texts.decode(texts.read(path, MAX_INDEX_BYTES)))
    shard_names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_names, dict) or not shard_names:
        raise FileFault(
            "is not an index of shards: it has no weight_map of keys and files. "
            "Pass the checkpoint or its folder."
        )
    for key, name in shard_names.items():
        if not _stays_inside(name):
            raise FileFault(
                f"puts {key!r} in {name!r}, which is not a file inside the index's folder. "
                "Move the shard there, and correct the index."
            )
    return shard_names


def _stays_inside(name: object) -> bool:
    """By the name alone: in the hub's cache, every file is a link that leads out of its folder."""
    if not isinstance(name, str) or "\0" in name:
        return False
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts
