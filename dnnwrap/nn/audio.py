"""Audio as a model's input: the ops that resample it and make the model's features."""

import math
from dataclasses import replace

from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.base.samples import HIGHEST_RATE, LOWEST_RATE
from dnnwrap.execution.calls.ends import Chunking
from dnnwrap.ir.graph import Constant, Graph, Value
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.interface import Interface
from dnnwrap.ops.audio.resample import Resample
from dnnwrap.ops.movement import Copy
from dnnwrap.ops.padding import Pad, Padding

_LAYER = "features"
_MOST_TAPS, _MOST_WEIGHTS = 1 << 13, 1 << 24  # of a resampler


class AudioInput:
    """For a model with the interface `of`. It gives that model's input, or stops at it."""

    def __init__(self, of: Interface, sample_rate: int, is_features_only: bool) -> None:
        features = of.features
        assert features is not None
        self.of, self.sample_rate, self.is_features_only = of, sample_rate, is_features_only
        self._ops, target = features.ops(of.bins), features.sample_rate
        self._resample = None
        if sample_rate != target:
            self._resample = Resample.between(sample_rate, target, features.resampler)
        chunk_size, rest = divmod((self._ops.chunk_size or 0) * sample_rate, target)
        sizes = self._resample.weight_shape if self._resample else (0, 0)
        if rest or sizes[1] > _MOST_TAPS or math.prod(sizes) > _MOST_WEIGHTS:
            why = f"a filter of over {_MOST_TAPS} taps or {_MOST_WEIGHTS} weights"
            raise InputError(
                f"resampling from {sample_rate} to {target} Hz would take "
                f"{'chunks that end between samples' if rest else why}. Resample the audio first."
            )
        self.chunking = _chunking(chunk_size, self._resample) if chunk_size else None
        # Only a kernel of the model's own can tell a frame's frequencies from its channels.
        axes = of.source.axes
        axes = axes.translate(str.maketrans("WC", "CW")) if "W" in axes else axes
        results = (
            (IOSpec("output", axes, of.source.axis_names),) if is_features_only else of.results
        )
        source = IOSpec("input", "NH", ("batch", "time"), sample_rate=sample_rate)
        self.interface = Interface(source, results, features)

    @staticmethod
    def rate_for(interface: Interface, given: object) -> int:
        if interface.features is None:
            raise InputError(
                "its file names no audio features, so it takes no samples. Call it on its own "
                "input, or add a `features` key."
            )
        if given is None:
            return interface.features.sample_rate
        rate = checks.integer("sample_rate", given)
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise InputError(
                f"sample_rate is {rate}, outside the limits of {LOWEST_RATE} to {HIGHEST_RATE}. "
                "Give it in Hz."
            )
        return rate

    def add_to(self, graph: Graph, dtype: DType) -> Value:
        """The graph's input and the nodes after it. Returns the features, in this dtype."""
        log_mel, stats, multiple, _ = self._ops
        computes = self._resample or log_mel or stats
        x = graph.input(self.interface.source.type_in(dtypes.FLOAT32 if computes else dtype))
        if self._resample:
            x = graph.add(_LAYER, self._resample, x, Constant(self._resample.weight()))
            if self.chunking:
                margin = self._resample.rules()[0](self.chunking.margin)
                x = graph.add(_LAYER, Pad(Padding(-margin, -margin)), x)
        if log_mel:
            has_columns = "W" in self.of.source.axes and not self.is_features_only
            x = graph.add(_LAYER, replace(log_mel, has_columns=has_columns), x)
        for each in stats:
            x = graph.add(_LAYER, each.application, x, graph.add(_LAYER, each, x))
        if x.type.dtype != dtype:
            x = graph.add(_LAYER, Copy(dtype), x, label="cast")
        return graph.add(_LAYER, Pad(Padding(multiple=multiple)), x) if multiple > 1 else x


def _chunking(size: int, resample: Resample | None) -> Chunking:
    """Such that each chunk is what it would be if the whole item were resampled first."""
    if not resample:
        return Chunking(size)
    margin = -(resample.reach // -resample.down) * resample.down  # which keeps the filter's phase
    return Chunking(size, margin, resample.rules()[0].shortest_input(1) - 1)
