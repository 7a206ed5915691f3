"""A stream's pushes: each is a window whose first rows were kept on the device by the last one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnwrap.arrays import Dims, View
from dnnwrap.errors import InputError
from dnnwrap.planning import rounds
from dnnwrap.planning.batches import Packed, Source
from dnnwrap.planning.histories import History
from dnnwrap.planning.plan_cache import PlanCache
from dnnwrap.planning.rounds import Piece
from dnnwrap.planning.work import Turn


class _Push(NamedTuple):
    results: Sequence[tuple[Dims, Dims]]
    source: Source
    emitted: int  # once it has run


class Streamed:
    def __init__(self, packed: Packed) -> None:
        self.program, self._packed = packed.program, packed
        self.is_ending = False
        self._received = self._emitted = 0
        self._start = 0  # the first row of the whole input that is still kept
        self._history: History | None = None

    def check(self, inputs: list[View], out: View | None) -> _Push:
        packed, reach = self._packed, self._packed.reach
        source = packed.read_item(inputs[0].form, "chunk")
        received = self._received + source.length
        if received > packed.longest:
            packed.check_length(received)
        emitted = reach.outputs(received) if self.is_ending else reach.final_outputs(received)
        return _Push((packed.item_result(emitted - self._emitted),), source, emitted)

    def turns(
        self, plans: PlanCache, push: _Push, inputs: list[View], targets: list[int]
    ) -> Iterator[Turn]:
        packed, reach, history = self._packed, self._packed.reach, self._history
        _, type, row_stride, inner_stride, added = push.source
        if history is None:
            history = self._history = plans.histories.take(packed.program)
        elif history.pool is not plans.histories:
            raise InputError(f"{self.program.name}: a stream's chunks must all be on one device.")
        kept, valid = self._received - self._start, push.emitted - self._emitted
        skip = self._emitted - self._start // reach.rule.stride
        piece = Piece(
            *(inputs[0].address - kept * row_stride, type, row_stride, inner_stride, kept + added),
            *(targets[0], skip, valid, valid, self._emitted, history.current, kept),
        )
        if valid:
            yield from packed.turns(plans, [piece], packed.item_strides)
        if added:
            start, _ = reach.span(skip + valid, skip + valid + 1, piece.length)
            rest = rounds.cut(piece, start, piece.length, packed.row_size)
            table = rounds.repeated(rest, 1, 1, packed.item_strides)
            yield history.keeper, None, [table.buffer_info()[0], history.spare]
            history.current, history.spare = history.spare, history.current
            self._start += start
        self._received, self._emitted = self._received + added, push.emitted
