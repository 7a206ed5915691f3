"""A long item of a model that reduces over time: several passes, each in windows."""

from collections.abc import Iterator, Sequence
from functools import partial

from dnnwrap.execution.calls.invocation import Dispatch
from dnnwrap.execution.calls.packed import PackedProgram
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.ir.graph import Value
from dnnwrap.ir.types import Shape, TensorSpec
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.memory_plan import Lifetime, lay_out
from dnnwrap.lowering.program import Program
from dnnwrap.lowering.segment_table import Segment, Strides
from dnnwrap.passes.reductions import in_passes

_SAVED = IOSpec("saved", "NCHW", ())


class Passes:
    """What one leaves for another is as long as the item, so it is spilled to the host."""

    def __init__(self, whole: Program) -> None:
        self.programs: list[PackedProgram] = []
        self._gathers: list[bool] = []
        self._lifetimes: dict[Value, tuple[int, int]] = {}
        parts = in_passes(whole.source)
        for index, (graph, gathers) in enumerate(parts):
            written = graph.outputs[gathers:]
            if index == len(parts) - 1:
                results = list(whole.io[1:])
            else:
                results = [_SAVED] * len(written)
                self._lifetimes |= dict.fromkeys(written, (index, index))
            self._lifetimes |= {v: (self._lifetimes[v][0], index) for v in graph.inputs[1:]}
            io = [whole.io[0], *[_SAVED] * (len(graph.inputs) - 1), *results]
            program = Program(whole.name, graph, io, packed=True, most_items=1)
            self.programs.append(PackedProgram(program))
            self._gathers.append(gathers)

    def spilled(self, length: int) -> tuple[dict[Value, int], int]:
        """Each saved tensor's offset, and their total, for an item of this length."""
        blocks = [
            Lifetime(_spec(value, length).nbytes * (length > 0), *span)
            for value, span in self._lifetimes.items()
        ]
        offsets, total = lay_out(blocks)
        return dict(zip(self._lifetimes, offsets, strict=True)), total

    def dispatches(
        self, plans: PlanSource[P], segments: Sequence[Segment], strides: Sequence[Strides]
    ) -> Iterator[Dispatch[P]]:
        offsets, total = self.spilled(segments[0].length)
        return plans.in_passes(total, partial(self._dispatches, plans, segments, strides, offsets))

    def _dispatches(
        self,
        plans: PlanSource[P],
        segments: Sequence[Segment],
        strides: Sequence[Strides],
        offsets: dict[Value, int],
        start: int,
    ) -> Iterator[Dispatch[P]]:
        first = segments[0]
        addresses = {value: start + offset for value, offset in offsets.items()}
        for packed, gathers in zip(self.programs, self._gathers, strict=True):
            whole = []
            for value, output in zip(packed.program.source.outputs, packed.outputs, strict=True):
                rows = output.field.outputs(first.length)
                own = first._replace(target=addresses.get(value, 0), valid=rows, written=rows)
                whole.append((own, output.item_strides))
            if packed is self.programs[-1]:
                whole[gathers:] = zip(segments, strides, strict=True)
            yield from _in_windows(plans, packed, gathers, whole, addresses)


def _in_windows(
    plans: PlanSource[P],
    packed: PackedProgram,
    gathers: bool,
    whole: Sequence[tuple[Segment, Strides]],
    addresses: dict[Value, int],
) -> Iterator[Dispatch[P]]:
    """Every window writes each vector, and the last one has gathered all of it."""
    timed = [n for n, each in enumerate(packed.outputs) if n < gathers or not each.is_per_item]
    segments, strides = zip(*(whole[n] for n in timed), strict=True)
    fields = [packed.outputs[n].field for n in timed]
    longest = packed.longest_item(plans)
    for start, window in segment_table.windows(segments, fields, longest, strides, packed.row_size):
        length, own = window[0].length, dict(zip(timed, window, strict=True))
        units = packed.packer.units(length)
        written = [
            segment_table.repeated(own.get(n, vector), units, 1, steps)
            for n, (vector, steps) in enumerate(whole)
        ]
        # The first input's table is the one that all ops read, and so says what is gathered.
        read = [segment_table.repeated(window[0], units, 1, strides[0])]
        for value in packed.program.source.inputs[1:]:
            spec, rule = _spec(value, length), value.type.rule
            size, kind = spec.dtype.itemsize, segment_table.SOURCE_TYPES.index(spec.dtype)
            row = spec.strides[1] * size
            source = addresses[value] + start // rule.step * row
            saved = Segment(source, kind, row, size, length and rule(length), 0, 0, 0, 0)
            read.append(segment_table.repeated(saved, units, 1, strides[0]))
        tables = read + written[gathers:]
        yield packed.plan(plans, units), None, [table.buffer_info()[0] for table in tables]


def _spec(value: Value, length: int) -> TensorSpec:
    return TensorSpec(value.type.at(Shape(1, length, 1, 1)), value.type.dtype)
