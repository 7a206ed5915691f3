"""What a model's streams keep: the last frames of their input, or the last rows of each layer.

A stream's progress is one number, the frames that it has received. All here is worked out from
that, for an array of streams at once.
"""

import math
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.packed import PackedProgram
from dnnwrap.execution.calls.ragged import RaggedProgram
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.ir.frontier import Frontier
from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.lowering.program import Program
from dnnwrap.lowering.segment_table import MOST_SEGMENTS, copied, table_words
from dnnwrap.passes import streaming

Counts = NDArray[np.int64]
Segments = NDArray[Any]  # of `segment_table.RECORD`

# Up to so many units of overlap between windows, computing them again costs less than a copy of
# each layer's taps, and keeps the kernels that run several layers as one.
_MOST_RECOMPUTED = 2
_MOST_UNITS_A_ROUND = 256  # of one stream, since the taps are several times a layer's input
_FLOAT = dtypes.FLOAT32.itemsize


class Streams:
    """What all the streams of one model share."""

    def __init__(self, packed: RaggedProgram) -> None:
        self.packed, self.unit = packed, packed.packer.stride
        self._final = [Frontier.of(f.rule.step, f.after, f.least_streamed) for f in packed.fields]
        self.known: Memo[object, Any] = Memo()  # the pushes that they soon repeat
        self._ways: tuple[_LayerRows | None, Keeping] | None = None

    def check_can_stream(self) -> None:
        if reason := self.packed.why_not_streamed:
            raise InputError(f"{self.packed.program.name} cannot stream: {reason}")

    def outputs(self, received: Any, has_ended: bool = False) -> Counts:
        """The final rows of each output, for each stream."""
        if has_ended:
            return np.array(
                [f.rule(received) * (received >= f.shortest) for f in self.packed.fields]
            )
        return np.array([final(received) for final in self._final])

    @property
    def lookahead(self) -> int:
        """The most frames after its own that an output waits for."""
        fields = self.packed.fields
        return max(0, *(math.floor(each.after) + 1 - math.ceil(each.rule.step) for each in fields))

    def keeping(self, plans: PlanSource[Any]) -> "Keeping":
        """The cheaper way, of those that fit the arena."""
        if not self._ways:
            with plans.released():
                self._ways = self._by_layer(), _InputFrames(self)
        layers, frames = self._ways
        if layers and plans.capacity(layers.runner.program) >= layers.least_units:
            return layers
        return frames

    def _by_layer(self) -> "_LayerRows | None":
        packed = self.packed
        overlap = max(each.before + each.after + 1 - each.rule.step for each in packed.fields)
        is_deep = overlap > _MOST_RECOMPUTED * self.unit
        return (
            _LayerRows(self)
            if is_deep and streaming.can_keep_state(packed.program.source)
            else None
        )


class Keeping(ABC):
    runner: PackedProgram
    slot_bytes: int  # of one stream
    steady: int  # frames, from which on a push's work repeats with every unit
    # Or else a launch of its own moves the state on, after the plan.
    is_in_plan: bool

    def __init__(self, streams: Streams) -> None:
        self.unit, self._packed = streams.unit, streams.packed

    def state_bytes(self, capacity: int) -> int:
        """The slots, and after them room for that launch's table."""
        has_table = capacity > 1 and not self.is_in_plan
        return (
            capacity * self.slot_bytes + has_table * table_words(capacity) * dtypes.INT64.itemsize
        )

    def phase(self, received: Any) -> Any:
        """The fewest frames after which a push does the same."""
        return received - (received > self.steady) * (
            (received - self.steady) // self.unit * self.unit
        )

    @property
    def most_items(self) -> int:
        return min(self._packed.most_items, MOST_SEGMENTS)

    @abstractmethod
    def most_units(self, count: int, length: int) -> int:
        """Of a push of up to so many frames to each of so many streams, or of a flush."""

    def longest_chunk(self, plans: PlanSource[Any]) -> int:
        """A longer one is pushed in parts."""
        return sys.maxsize

    @abstractmethod
    def place(self, segments: Segments, received: Counts, has_ended: bool) -> Segments | None:
        """Complete segments that have their chunk, their slot and their outputs.

        They have an axis for the outputs. Returns those of the launch that moves the state on.
        """


class _InputFrames(Keeping):
    """A push is a window of the whole input, whose first frames were kept by the last push."""

    is_in_plan = False

    def __init__(self, streams: Streams) -> None:
        super().__init__(streams)
        self.runner = packed = streams.packed
        self.slot_bytes = aligned(packed.least_window * packed.row_size * _FLOAT)
        # Where the window of output j starts: floor(j * step - before).
        self._scale = math.lcm(
            *(n.denominator for f in packed.fields for n in (f.rule.step, f.before))
        )
        self._steps, self._before = (
            np.array([[int(n * self._scale)] for n in each])
            for each in zip(*((f.rule.step, f.before) for f in packed.fields), strict=True)
        )
        frames = streaming.warming_frames(packed.program.source)
        outputs = streams.outputs(frames)
        self.steady = streaming.first_steady(
            np.vstack([outputs, self._start(frames, outputs)]), self.unit
        )

    def most_units(self, count: int, length: int) -> int:
        packed = self._packed
        return count * packed.packer.units(min(length + packed.least_window, packed.longest))

    def place(self, segments: Segments, received: Counts, has_ended: bool) -> Segments | None:
        emitted, added = segments["position"], segments["length"][0].copy()
        start = self._start(received, emitted)
        kept = received - start
        segments["source"] -= kept * segments["row_stride"]
        segments["saved_rows"] = kept
        segments["skip"] = emitted - start * self._scale // self._steps
        keeping = None if has_ended else copied(segments[0])
        has_output = segments["valid"].any(0)  # or else it only clears its targets
        segments["length"] = length = (kept + added) * has_output
        segments["saved_rows"] *= has_output
        segments["padded_length"] = self._packed.packer.units_of_array(length)
        if keeping is not None:
            keeping["skip"] = self._start(received + added, emitted + segments["valid"]) - start
            keeping["length"] = kept + added
        return keeping

    def _start(self, received: Counts, emitted: Counts) -> Counts:
        """The first frame that the outputs still to come need."""
        field = self._packed.fields[0]
        first = (emitted * self._steps - self._before).min(0) // self._scale
        least = max(field.shortest, field.edge)
        return np.maximum(np.minimum(first, received - least), 0) // self.unit * self.unit


class _LayerRows(Keeping):
    """A push runs only its new frames, through a graph whose layers keep what they read again."""

    is_in_plan = True

    def __init__(self, streams: Streams) -> None:
        super().__init__(streams)
        program = streams.packed.program
        self._own = own = streaming.with_state(program.source)
        self.runner = PackedProgram(Program(program.name, own.graph, program.io, packed=True))
        self.slot_bytes, self.steady = aligned(own.state_bytes), own.steady
        self.least_units = max(own.first_units + 1, own.last_units)
        self._stride, self._least = self.runner.packer.stride, self._packed.fields[0].least_streamed

    def most_units(self, count: int, length: int) -> int:
        units = min(-(length // -self._stride), _MOST_UNITS_A_ROUND)
        return max(count * (units + self._own.first_units), self._own.last_units)

    def longest_chunk(self, plans: PlanSource[Any]) -> int:
        units = plans.capacity(self.runner.program) - self._own.first_units
        return min(units, _MOST_UNITS_A_ROUND) * self._stride

    def place(self, segments: Segments, received: Counts, has_ended: bool) -> Segments | None:
        added = segments["length"][0].copy()
        units = np.full_like(added, self._own.last_units)
        if not has_ended:
            is_first = (received < self._least) & (received + added >= self._least)
            later = np.where(is_first, received + added - self._least, added)
            units = np.maximum(is_first * self._own.first_units - later // -self._stride, 1)
            segments["saved"] *= added > 0  # with a slot, no frames would end the stream
        segments["padded_length"], segments["length"] = units, units * self._stride
        segments["silent_rows"] = units * self._stride - added
        segments["received"] = self.phase(received)
        return None
