"""A whole network or front-end. Along time, the items of a batch run packed end to end."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from dnnwrap.base import arrays, checks, dtypes
from dnnwrap.base.arrays import ArrayView
from dnnwrap.base.caches import Memo
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.base.tracers import untraced
from dnnwrap.execution.calls.chunks import ChunkedProgram
from dnnwrap.execution.calls.ragged import DenseCall, ListCall, PaddedCall, RaggedProgram
from dnnwrap.execution.calls.static import StaticShapeCall
from dnnwrap.execution.fast_paths import FastPaths
from dnnwrap.execution.streams.keeping import Streams
from dnnwrap.execution.warmup import Progress, warm_up
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.lowering.program import Program
from dnnwrap.nn import topology
from dnnwrap.nn.audio import AudioInput
from dnnwrap.nn.interface import Interface
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.lengths import Lengths
from dnnwrap.nn.stream import Stream, StreamPool, checked_capacity
from dnnwrap.ops.movement import Copy
from dnnwrap.runtime import Runtime

_LISTS = (list, tuple)
_RATES_REMEMBERED = 16


@dataclass(frozen=True, slots=True)
class _Ways:
    """Of calling one program. They are replaced together, so none outlives its weights."""

    dense: StaticShapeCall | DenseCall
    streams: Streams | None = None  # with a time axis
    fast_paths: FastPaths | None = None  # likewise


@dataclass(frozen=True)
class Origin:
    """Where a model's weights were loaded from."""

    source: str
    left_out: list[str]  # optional layers that had none there


class Model(Layer):
    """Made by `dnnwrap.load`."""

    _saver: ClassVar[Callable[["Model", object], None]]  # see importers/saving.py

    def __init__(
        self,
        name: str,
        interface: Interface,
        layers: Mapping[str, Layer],
        order: topology.Topology,
        dtype: DType,
        runtime: Runtime,
        origin: Origin,
        audio: AudioInput | None = None,
    ) -> None:
        super().__init__(dtype)
        self.name = name
        self.runtime = runtime
        self.interface = audio.interface if audio else interface
        self.origin = origin
        self._adopt(layers)
        self._order = order
        self._audio = audio
        self._from_audio: Memo[tuple[int, bool], Model] = Memo(_RATES_REMEMBERED)
        self._ways: _Ways | None = None
        self._warmed, self._largest_pool = set[tuple[int, int]](), 1

    @untraced
    def __call__(self, x: Any, lengths: Any = None, *, out: Any = None) -> Any:
        """The output for a batch, as a new array of x's kind or else in `out`.

        With `lengths`, x is padded and the result is (output, its lengths). A list of items without
        a batch axis gives a list. Several outputs are a dict, as are their lengths and `out`.
        """
        ways = self._ways or self._made()
        fast_paths = ways.fast_paths if lengths is None and out is None else None
        if fast_paths and (y := fast_paths.run(x)) is not None:
            return y
        if isinstance(x, _LISTS):
            return self._call_on_items(x, lengths, out)
        inputs, named = [arrays.view(x)], self.interface.named
        outs = () if out is None else self._outs(out)
        if lengths is None:
            results = self.runtime.execute(ways.dense, inputs, outs)
            if fast_paths:
                fast_paths.remember(x, inputs[0], self.runtime.executor_for(inputs[0].device))
            return named(results)
        given = Lengths(self.name, lengths)
        call = PaddedCall(self._in_time("take lengths").packed, given.values)
        out_lengths = [*map(given.like, call.out_lengths)]  # first: a copy to a GPU waits for it
        return named(self.runtime.execute(call, inputs, outs)), named(out_lengths)

    def from_audio(self, sample_rate: int | None = None) -> "Model":
        """The same model, with the same weights, of (batch, samples): floats within ±1, or int16.

        The rate is by default that of its features. Any other is resampled.
        It has plans of its own, and so its own copy of any folded or repacked weights.
        """
        return self._of_audio(sample_rate, bool(self._audio and self._audio.is_features_only))

    def features(self, sample_rate: int | None = None) -> "Model":
        """A model from such samples to this one's usual input, in float32."""
        return self._of_audio(sample_rate, is_features_only=True)

    def warmup(self, batch: int, length: int, *, progress: Progress | None = None) -> None:
        """Plan and allocate for every batch up to this size, and keep the plans.

        `progress` is called with the number of plans made and the number in all. The plans last
        as long as the model and its weights. With device="auto", it warms the first GPU.
        """
        streams = self._in_time("be warmed up for a range of sizes; call it once on each shape")
        packed = streams.packed
        with checks.blamed(self.name):
            batch = checks.integer("batch", batch)
            least = packed.shortest if packed.why_not_streamed else 1  # of a chunk
            length = max(checks.integer("length", length, least), packed.shortest)
            if progress is not None and not callable(progress):
                raise InputError(f"progress must be a function of two counts, not {progress!r}.")
        packed.check_length(length)
        pushed = min(batch, self._largest_pool)
        warm_up(self.runtime.executor(), streams, batch, length, pushed, progress or _quietly)
        self._warmed.add((batch, length))

    @untraced
    def stream(self) -> Stream:
        """Open a stream, which takes one item in chunks."""
        return Stream(self._pool(1))

    @untraced
    def stream_pool(self, capacity: int) -> StreamPool:
        """Room for so many streams, any of which one push steps. See docs/streaming.md."""
        with checks.blamed(self.name):
            capacity = checked_capacity("capacity", capacity)
        pool, executor = self._pool(capacity), self.runtime.executor()
        with executor.planning() as plans:
            pool._slots.allocate(plans)
        if capacity > self._largest_pool:
            # An earlier warmup covers this pool too. It could not know that there would be one.
            for batch, length in list(self._warmed):
                warm_up(executor, self.streams(), batch, length, min(batch, capacity), _quietly)
            self._largest_pool = capacity
        return pool

    def streams(self) -> Streams:
        """Not public."""
        return self._in_time("stream")

    def _pool(self, capacity: int) -> StreamPool:
        streams = self.streams()
        streams.check_can_stream()
        return StreamPool(self.runtime, streams, self.interface.named, capacity)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write model.yaml and model.safetensors into this folder, which `dnnwrap.load` takes."""
        Model._saver(self, folder)

    def dense_call(self) -> StaticShapeCall | DenseCall:
        """Not public."""
        return self._made().dense

    def _of_audio(self, sample_rate: object, is_features_only: bool) -> "Model":
        own = self._audio.of if self._audio else self.interface
        with checks.blamed(self.name):
            key = AudioInput.rate_for(own, sample_rate), is_features_only
            if self._audio and key == (self._audio.sample_rate, self._audio.is_features_only):
                return self
            if known := self._from_audio.get(key):
                return known
            audio = AudioInput(own, *key)
        parts: tuple[Any, ...] = self._children, self._order, self.dtype
        layers, order, dtype = ({}, (), dtypes.FLOAT32) if is_features_only else parts
        made = Model(self.name, own, layers, order, dtype, self.runtime, self.origin, audio)
        return self._from_audio.remember(key, made)

    def _made(self) -> _Ways:
        ways = self._ways
        if ways is None:
            interface = self.interface
            io = (interface.source, *interface.results)
            program = Program(
                self.name, self._graph(), io, packed=interface.has_time, is_model=True
            )
            if interface.has_time:
                chunking = self._audio and self._audio.chunking
                packed = ChunkedProgram(program, chunking) if chunking else RaggedProgram(program)
                dense = DenseCall(packed)
                ways = _Ways(dense, Streams(packed), FastPaths(dense))
            else:
                ways = _Ways(StaticShapeCall(program))
            self._ways = ways
        return ways

    def _graph(self) -> Graph:
        graph, kept = Graph(), dict[topology.Slot, Value]()
        if self._audio:
            x = self._audio.add_to(graph, self.dtype)
        else:
            x = graph.input(self.interface.source.type_in(self.dtype))
        last, outputs = topology.add_to(graph, self._order, self._children, x, kept), list[Value]()
        for spec in self.interface.results:
            y = kept.get(spec.name, last)
            if (
                y in graph.inputs or y in outputs
            ):  # each array of the caller's is a tensor of its own
                y = graph.add(spec.name, Copy(self.dtype), y)
            outputs.append(y)
        return Graph(graph.inputs, graph.leading_to(outputs).nodes, outputs)

    def _outs(self, out: Any) -> list[Any]:
        names = [spec.name for spec in self.interface.results]
        if len(names) == 1:
            return [out]
        if not isinstance(out, Mapping) or set(out) != set(names):
            raise InputError(
                f"{self.name}: out must be a dict of arrays for {checks.listing(names)}."
            )
        return [out[name] for name in names]

    def _in_time(self, purpose: str) -> Streams:
        streams = self._made().streams
        if streams is None:
            raise InputError(f"{self.name} has no time axis, so it cannot {purpose}.")
        return streams

    def _call_on_items(self, items: Sequence[Any], lengths: Any, out: Any) -> list[Any]:
        if lengths is not None or out is not None:
            raise InputError(f"{self.name}: a list of items takes neither lengths nor out.")
        call = ListCall(self._in_time("take a list of items; stack them").packed)
        inputs: list[ArrayView] = []
        try:
            inputs.extend(map(arrays.view, items))
        except InputError as error:
            raise InputError(f"{self.name}: the item at index {len(inputs)}: {error}") from None
        results = self.runtime.execute(call, inputs) if inputs else []
        count = len(self.interface.results)
        return [
            self.interface.named(results[at : at + count]) for at in range(0, len(results), count)
        ]

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        if self._audio:
            raise InputError(
                f"{self.name} takes audio, so it cannot be a layer. Call it by itself."
            )
        return topology.add_to(graph, self._order, self._children, x, {})

    def __repr__(self) -> str:
        rate = self.interface.source.sample_rate
        layers = checks.listing([*[f"features of {rate} Hz"] * bool(rate), *self._children])
        return f"<dnnwrap.Model {self.name!r} in {self.dtype}: {layers}>"

    def _forget_programs(self) -> None:
        self._ways = None
        self._warmed.clear()


def _quietly(done: int, total: int) -> None:
    pass


def checked(model: object) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"expected a model from dnnwrap.load, not {type(model).__name__}.")
    return model
