"""Resamplers that take a signal in blocks, and give what they would for the whole."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dnnwrap.base.samples import as_floats
from dnnwrap.io.audio.blocks import Floats
from dnnwrap.ops.audio.resample import Resample

_PRODUCTS_AT_ONCE = 1 << 18


def _soxr(blocks: Iterable[Floats], rate: int, target: int) -> Iterator[Floats]:
    """Of (frames,) or (frames, channels)."""
    import soxr

    stream = None
    for block in blocks:
        stream = stream or soxr.ResampleStream(rate, target, math.prod(block.shape[1:]))
        yield stream.resample_chunk(np.ascontiguousarray(block))
    if stream:
        yield stream.resample_chunk(block[:0], last=True)


def _torchaudio(blocks: Iterable[Floats], rate: int, target: int) -> Iterator[Floats]:
    op = Resample.between(rate, target, "torchaudio")
    up, down, width = op.up, op.down, op.reach
    # Row p is for an output that lies p / up of a sample after an input.
    taps = op.taps(np.arange(1 - width, width + 1) - np.arange(up)[:, None] / up)
    # Output n lies at input n * down / up. `held` starts with the next output's first input.
    held, done = np.zeros(width - 1, np.float32), 0

    def ready() -> Iterator[Floats]:
        nonlocal held, done
        first = done * down // up
        stop = -((first + len(held) - 2 * width + 1) * up // -down)
        step = max(_PRODUCTS_AT_ONCE // taps.shape[1], 1)
        for start in range(done, stop, step):
            inputs, phases = np.divmod(np.arange(start, min(start + step, stop)) * down, up)
            windows = sliding_window_view(held, 2 * width)[inputs - first]
            yield np.einsum("nk,nk->n", windows, taps[phases])
        done = max(done, stop)
        held = held[done * down // up - first :]

    for block in blocks:
        held = np.concatenate([held, block])
        yield from ready()
    held = np.pad(held, (0, width))
    yield from ready()


_RESAMPLERS = {"soxr": _soxr, "torchaudio": _torchaudio}


def resampled(blocks: Iterable[Floats], rate: int, target: int, resampler: str) -> Iterable[Floats]:
    """Blocks may be int16, and stay so at their own rate."""
    if rate == target:
        return blocks
    return _RESAMPLERS[resampler](map(as_floats, blocks), rate, target)
