"""A stream's pushes: each is a window whose first rows were kept on the device by the last one."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import ArrayMeta, ArrayView
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.calls.ragged import Item, RaggedProgram, Tables
from dnnwrap.execution.captures import Capture
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.execution.stream_state import StreamState
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.program import Result, Signature
from dnnwrap.lowering.segment_table import POSITION, SAVED, SOURCE, TARGET, UNITS, Segment


class _Progress(NamedTuple):
    kept: int  # rows of saved state
    skips: tuple[int, ...]  # each output's rows from those that have been given already


class _Push(NamedTuple):
    """What a chunk of some form does at some point of a stream. Its addresses count from zero."""

    results: Sequence[Result]
    added: int
    item: Item
    tables: Tables  # none where it gives no rows
    signature: Signature
    keeping: "array[int]"  # the table of the rows that later outputs need
    after: _Progress


class StepCache:
    """Shared by the streams of a model, which soon go through the same few states."""

    def __init__(self, packed: RaggedProgram) -> None:
        self.packed = packed
        self.known: Memo[tuple[ArrayMeta, _Progress, bool], _Push] = Memo()

    def work_out(self, meta: ArrayMeta, progress: _Progress, is_last: bool) -> _Push:
        packed, fields, strides = self.packed, self.packed.fields, self.packed.item_strides
        _, type, row_stride, inner_stride, added = packed.read_item(meta, "chunk")
        (kept, skips), length = progress, progress.kept + added
        ends = [each.outputs(length) if is_last else each.final_outputs(length) for each in fields]
        source = (-kept * row_stride, type, row_stride, inner_stride, length)
        item = [
            Segment(*source, 0, skip, end - skip, end - skip, saved_rows=kept)
            for skip, end in zip(skips, ends, strict=True)
        ]
        units, reached = packed.packer.units(length), list(zip(fields, ends, strict=True))
        tables = [
            segment_table.repeated(s, units, 1, n) for s, n in zip(item, strides, strict=True)
        ]
        start = min(field.span(end, end + 1, length)[0] for field, end in reached)
        keeping = segment_table.cut(item[0], start, length, packed.row_size)
        keeping = keeping._replace(saved=start * packed.row_size * dtypes.FLOAT32.itemsize)
        return _Push(
            [out.item_result(own.valid) for out, own in zip(packed.outputs, item, strict=True)],
            added,
            item,
            tables if any(segment.valid for segment in item) else (),
            packed.signature(units),
            segment_table.repeated(keeping, 1, 1, strides[0]),
            _Progress(length - start, tuple(end - f.first_output(start) for f, end in reached)),
        )


class StreamCall(Invocation):
    def __init__(self, steps: StepCache) -> None:
        super().__init__(steps.packed.program)
        self._packed, self._steps = steps.packed, steps
        self.is_ending = False
        self._progress = _Progress(0, (0,) * len(steps.packed.outputs))
        self._received = self._emitted = 0
        self._saved: StreamState | None = None
        self._is_in_a_graph = False  # which always reads the saved rows from the same block

    def check_samples(self, inputs: list[ArrayView]) -> None:
        self._packed.read_item.check_samples(inputs[0], "chunk")

    def check(self, inputs: list[ArrayView], outs: Outs) -> _Push:
        key, known = (inputs[0].meta, self._progress, self.is_ending), self._steps.known
        push = known.get(key) or known.remember(key, self._steps.work_out(*key))
        if self._received + push.added > self._packed.longest:
            self._packed.check_length(self._received + push.added)
        return push

    def dispatches(
        self, plans: PlanCache | Capture, push: _Push, addresses: list[int]
    ) -> Iterator[Dispatch[Any]]:
        packed, saved, chunk = self._packed, self._saved, addresses[0]
        _, added, item, blanks, signature, keeping, after = push
        if saved is None:
            saved = self._saved = plans.states.take(packed.state_shape)
        elif saved.pool is not plans.states:
            self._borrow(plans, push, saved)

        if blanks and blanks[0][UNITS] <= plans.capacity(self.program):
            tables = []
            for blank in blanks:
                tables.append(table := blank[:])
                table[SOURCE] += chunk
                table[TARGET] = addresses[len(tables)]
                table[POSITION], table[SAVED] = self._emitted, saved.current
            yield packed.dispatch(plans, tables, signature)
        elif blanks:
            source, position = item[0].source + chunk, self._emitted
            placed = [
                each._replace(source=source, target=target, position=position, saved=saved.current)
                for each, target in zip(item, addresses[1:], strict=True)
            ]
            yield from packed.dispatches(
                cast(PlanSource[Any], plans), [placed], packed.item_strides
            )
        if added:
            table = keeping[:]
            table[SOURCE] += chunk
            table[SAVED] += saved.current
            yield saved.save, None, [table.buffer_info()[0], saved.spare]
            if self._is_in_a_graph:
                kept = Segment(0, 0, 0, 0, after.kept, 0, 0, 0, 0, saved_rows=after.kept)
                table = segment_table.repeated(kept, 1, 1, packed.item_strides[0])
                table[SAVED] = saved.spare
                yield saved.save, None, [table.buffer_info()[0], saved.current]
            else:
                saved.current, saved.spare = saved.spare, saved.current
            self._progress = after
        self._received += added
        self._emitted += item[0].valid

    def _borrow(self, plans: PlanCache | Capture, push: _Push, saved: StreamState) -> None:
        """In a capture, for a push that each replay can make once more."""
        name = self.program.name
        if not plans.borrow(saved):
            raise InputError(
                f"{name}: a stream's chunks must all be on one device, and one that began in a "
                "captured graph must end in it."
            )
        if push.after != self._progress or self.is_ending or self._packed.longest < sys.maxsize:
            raise InputError(
                f"{name}: a captured push must leave the stream as it found it, but for the values "
                "that it keeps. Push some chunks first, and capture one whose length is a multiple "
                f"of {self._packed.packer.stride}. A model with positions has no such push."
            )
        self._is_in_a_graph = True
