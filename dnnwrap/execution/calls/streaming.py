"""A stream's pushes: each is a window whose first rows were kept on the device by the last one."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from dnnwrap.base.arrays import ArrayMeta, ArrayView, Dims
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.invocation import DispatchOf
from dnnwrap.execution.calls.ragged import RaggedProgram
from dnnwrap.execution.captures import Capture
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.execution.stream_state import StreamState
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.program import Signature
from dnnwrap.lowering.segment_table import HISTORY, POSITION, SOURCE, TARGET, UNITS, Segment


class _State(NamedTuple):
    kept: int = 0  # rows of history
    skip: int = 0  # outputs of those rows that have been given already


class _Push(NamedTuple):
    """What a chunk of some form does in some state. Its addresses count from zero."""

    results: Sequence[tuple[Dims, Dims]]
    added: int
    piece: Segment
    table: "array[int]"
    signature: Signature
    keeping: "array[int]"  # the table of the rows that later outputs need
    after: _State


class StepCache:
    """Shared by the streams of a model, which soon go through the same few states."""

    def __init__(self, packed: RaggedProgram) -> None:
        self.packed = packed
        self.known: Memo[tuple[ArrayMeta, _State, bool], _Push] = Memo()

    def work_out(self, meta: ArrayMeta, state: _State, is_last: bool) -> _Push:
        packed, reach, strides = self.packed, self.packed.reach, self.packed.item_strides
        _, type, row_stride, inner_stride, added = packed.read_item(meta, "chunk")
        (kept, skip), length = state, state.kept + added
        end = reach.outputs(length) if is_last else reach.final_outputs(length)
        source, valid = (-kept * row_stride, type, row_stride, inner_stride, length), end - skip
        piece = Segment(*source, 0, skip, valid, valid, history_rows=kept)
        units = packed.packer.units(length)
        start, _ = reach.span(end, end + 1, length)
        return _Push(
            (packed.item_result(valid),),
            added,
            piece,
            segment_table.repeated(piece, units, 1, strides),
            packed.signature(units),
            segment_table.repeated(
                segment_table.cut(piece, start, length, packed.row_size), 1, 1, strides
            ),
            _State(length - start, end - start // reach.rule.stride),
        )


class StreamCall:
    def __init__(self, pushes: StepCache) -> None:
        self.program, self._packed, self._pushes = pushes.packed.program, pushes.packed, pushes
        self.is_ending = False
        self._state = _State()
        self._received = self._emitted = 0
        self._history: StreamState | None = None
        self._is_in_a_graph = False  # which always reads the history from the same block

    def check(self, inputs: list[ArrayView], out: ArrayView | None) -> _Push:
        key, known = (inputs[0].meta, self._state, self.is_ending), self._pushes.known
        push = known.get(key) or known.remember(key, self._pushes.work_out(*key))
        if self._received + push.added > self._packed.longest:
            self._packed.check_length(self._received + push.added)
        return push

    def dispatches(
        self, plans: PlanCache | Capture, push: _Push, inputs: list[ArrayView], targets: list[int]
    ) -> Iterator[DispatchOf[Any]]:
        packed, history, chunk = self._packed, self._history, inputs[0].address
        _, added, piece, table, signature, keeping, after = push
        if history is None:
            history = self._history = plans.histories.take(self.program)
        elif history.pool is not plans.histories:
            self._borrow(plans, push, history)

        if piece.valid and table[UNITS] <= plans.capacity(self.program):
            table = table[:]
            table[SOURCE] += chunk
            table[TARGET], table[POSITION], table[HISTORY] = (
                targets[0],
                self._emitted,
                history.current,
            )
            yield packed.turn(plans, table, signature)
        elif piece.valid:
            placed = piece._replace(source=piece.source + chunk, target=targets[0])
            placed = placed._replace(position=self._emitted, history=history.current)
            yield from packed.dispatches(
                cast(PlanSource[Any], plans), [placed], packed.item_strides
            )
        if added:
            table = keeping[:]
            table[SOURCE] += chunk
            table[HISTORY] += history.current
            yield history.keeper, None, [table.buffer_info()[0], history.spare]
            if self._is_in_a_graph:
                kept = Segment(0, 0, 0, 0, after.kept, 0, 0, 0, 0, history_rows=after.kept)
                table = segment_table.repeated(kept, 1, 1, packed.item_strides)
                table[HISTORY] = history.spare
                yield history.keeper, None, [table.buffer_info()[0], history.current]
            else:
                history.current, history.spare = history.spare, history.current
            self._state = after
        self._received += added
        self._emitted += piece.valid

    def _borrow(self, plans: PlanCache | Capture, push: _Push, history: StreamState) -> None:
        """In a capture, for a push that each replay can make once more."""
        name = self.program.name
        if not plans.borrow(history):
            raise InputError(
                f"{name}: a stream's chunks must all be on one device, and one that began in a "
                "captured graph must end in it."
            )
        if push.after != self._state or self.is_ending or self._packed.longest < sys.maxsize:
            raise InputError(
                f"{name}: a captured push must leave the stream as it found it, but for the values "
                "that it keeps. Push some chunks first, and capture one whose length is a multiple "
                f"of {self._packed.packer.stride}. A model with positions has no such push."
            )
        self._is_in_a_graph = True
