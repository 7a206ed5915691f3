"""Getting a micro-batch's table to the arena, before a launch that packs or unpacks."""

import ctypes
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Pass
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.protocols import Launch, TensorArgs

_WORDS = 510  # with two more, the 4 KiB that a kernel's arguments may take
_THREADS, _WORD_BYTES = 512, 8


class _Args(NamedTuple):
    """Only for the compile-time check: `launch` copies into the struct directly."""

    target: int
    count: int  # type: ignore[assignment]  # it hides tuple.count
    words: Annotated[Sequence[int], "CAPACITY"]


_KERNEL = args.kernel(Path(__file__).with_suffix(".cu"), "upload", _Args, {"CAPACITY": _WORDS})


def _bind(role: str, target: str, loaded: args.Loaded, tensors: TensorArgs) -> Launch:
    by_role, words = tensors[0], (ctypes.c_uint64 * (2 + _WORDS))()
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(words))
    upload = driver.launcher(loaded.function, 1, _THREADS, arguments)
    source = by_role[role].slot

    def launch(addresses: Sequence[int], stream: int) -> None:
        if not (rest := segment_table.words_past_first(addresses[source])):
            return  # the next launch's own argument holds all of it
        total = segment_table.LONE_WORDS + rest
        for done in range(0, total, _WORDS):
            count, offset = min(_WORDS, total - done), done * _WORD_BYTES
            words[0], words[1] = addresses[by_role[target].slot] + offset, count
            start = ctypes.addressof(words) + 2 * _WORD_BYTES
            ctypes.memmove(start, addresses[source] + offset, count * _WORD_BYTES)
            upload(stream)

    return launch


def of(role: str, target: str = "table") -> Pass:
    """For the table whose address stands for this operand of the first task."""
    return Pass(_KERNEL, partial(_bind, role, target), is_upload=True)
