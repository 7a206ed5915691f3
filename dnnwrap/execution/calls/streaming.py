"""A stream's pushes: each is a window whose first rows were kept on the device by the last one."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from dnnwrap.base.arrays import ArrayMeta, ArrayView
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.calls.ragged import RaggedProgram
from dnnwrap.execution.captures import Capture
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.execution.stream_state import StreamState
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.program import Result, Signature
from dnnwrap.lowering.segment_table import POSITION, SAVED, SOURCE, TARGET, UNITS, Segment


class _Progress(NamedTuple):
    kept: int = 0  # rows of saved state
    skip: int = 0  # outputs of those rows that have been given already


class _Push(NamedTuple):
    """What a chunk of some form does at some point of a stream. Its addresses count from zero."""

    results: Sequence[Result]
    added: int
    segment: Segment
    table: "array[int]"
    signature: Signature
    keeping: "array[int]"  # the table of the rows that later outputs need
    after: _Progress


class StepCache:
    """Shared by the streams of a model, which soon go through the same few states."""

    def __init__(self, packed: RaggedProgram) -> None:
        self.packed = packed
        self.known: Memo[tuple[ArrayMeta, _Progress, bool], _Push] = Memo()

    def work_out(self, meta: ArrayMeta, progress: _Progress, is_last: bool) -> _Push:
        packed, field, strides = self.packed, self.packed.field, self.packed.item_strides
        _, type, row_stride, inner_stride, added = packed.read_item(meta, "chunk")
        (kept, skip), length = progress, progress.kept + added
        end = field.outputs(length) if is_last else field.final_outputs(length)
        source, valid = (-kept * row_stride, type, row_stride, inner_stride, length), end - skip
        segment = Segment(*source, 0, skip, valid, valid, saved_rows=kept)
        units = packed.packer.units(length)
        start, _ = field.span(end, end + 1, length)
        return _Push(
            (packed.item_result(valid),),
            added,
            segment,
            segment_table.repeated(segment, units, 1, strides),
            packed.signature(units),
            segment_table.repeated(
                segment_table.cut(segment, start, length, packed.row_size), 1, 1, strides
            ),
            _Progress(length - start, end - start // field.rule.stride),
        )


class StreamCall(Invocation):
    def __init__(self, steps: StepCache) -> None:
        super().__init__(steps.packed.program)
        self._packed, self._steps = steps.packed, steps
        self.is_ending = False
        self._progress = _Progress()
        self._received = self._emitted = 0
        self._saved: StreamState | None = None
        self._is_in_a_graph = False  # which always reads the saved rows from the same block

    def check(self, inputs: list[ArrayView], outs: Outs) -> _Push:
        key, known = (inputs[0].meta, self._progress, self.is_ending), self._steps.known
        push = known.get(key) or known.remember(key, self._steps.work_out(*key))
        if self._received + push.added > self._packed.longest:
            self._packed.check_length(self._received + push.added)
        return push

    def dispatches(
        self, plans: PlanCache | Capture, push: _Push, addresses: list[int]
    ) -> Iterator[Dispatch[Any]]:
        packed, saved, (chunk, target) = self._packed, self._saved, addresses
        _, added, segment, table, signature, keeping, after = push
        if saved is None:
            saved = self._saved = plans.states.take(packed.state_shape)
        elif saved.pool is not plans.states:
            self._borrow(plans, push, saved)

        if segment.valid and table[UNITS] <= plans.capacity(self.program):
            table = table[:]
            table[SOURCE] += chunk
            table[TARGET], table[POSITION], table[SAVED] = (
                target,
                self._emitted,
                saved.current,
            )
            yield packed.dispatch(plans, table, signature)
        elif segment.valid:
            placed = segment._replace(source=segment.source + chunk, target=target)
            placed = placed._replace(position=self._emitted, saved=saved.current)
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
                table = segment_table.repeated(kept, 1, 1, packed.item_strides)
                table[SAVED] = saved.spare
                yield saved.save, None, [table.buffer_info()[0], saved.current]
            else:
                saved.current, saved.spare = saved.spare, saved.current
            self._progress = after
        self._received += added
        self._emitted += segment.valid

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
