"""Checkpoints as flat mappings that read a tensor only when it is asked for, and run no code."""

import os
from collections.abc import Mapping
from contextlib import ExitStack

from dnnwrap.base import settings
from dnnwrap.base.errors import InputError
from dnnwrap.io.checkpoints import configs, folders, hub, mappings, shards
from dnnwrap.io.checkpoints.lazy import Checkpoint
from dnnwrap.io.faults import reading


def open_checkpoint(owner: ExitStack, source: object) -> Checkpoint:
    """A mapping of arrays, a file, a folder or "hf:org/repo". `owner` closes the files."""
    if isinstance(source, Mapping):
        return mappings.open_mapping(source)
    if isinstance(source, str) and source.startswith("hf:"):
        snapshot = hub.Snapshot(source)
        checkpoint = shards.open_file_or_index(owner, snapshot.checkpoint, snapshot.shard)
        if not checkpoint.find_config:  # a .nemo holds its own
            checkpoint.find_config = lambda name: configs.read(snapshot.beside(name))
        return checkpoint
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "weights must be a mapping of arrays, a file, a folder, 'hf:org/repo' or 'random', "
            f"not {type(source).__name__}."
        )
    path = settings.parse_path("weights", source)
    with reading(path):
        file = folders.checkpoint_in(path) if path.is_dir() else path
    checkpoint = shards.open_file_or_index(owner, file, file.parent.joinpath)
    if not checkpoint.find_config:
        checkpoint.find_config = lambda name: configs.read(file.parent / name)
        checkpoint.shares_folder = file == path
    return checkpoint
