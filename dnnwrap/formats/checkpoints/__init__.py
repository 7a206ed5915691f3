"""Checkpoints as flat mappings that read a tensor only when it is asked for, and run no code."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from dnnwrap import settings
from dnnwrap.errors import InputError
from dnnwrap.formats.checkpoints import folders, hub, mappings, shards
from dnnwrap.formats.faults import reading


def open_checkpoint(owner: ExitStack, source: object) -> Mapping[str, Any]:
    """A mapping of arrays, a file, a folder or "hf:org/repo". `owner` closes the files."""
    if isinstance(source, Mapping):
        return mappings.open_mapping(source)
    if isinstance(source, str) and source.startswith("hf:"):
        return shards.open_file_or_index(owner, *hub.download(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "weights must be a mapping of arrays, a file, a folder, 'hf:org/repo' or 'random', "
            f"not {type(source).__name__}."
        )
    path = settings.parse_path("weights", source)
    with reading(path):
        file = folders.checkpoint_in(path) if path.is_dir() else path
    return shards.open_file_or_index(owner, file, file.parent.joinpath)
