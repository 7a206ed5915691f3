"""Streams that are in the same phase and get as many frames: one segment stands for them all."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnwrap.base.arrays import Preparer
from dnnwrap.execution.executor import Executor
from dnnwrap.execution.plan import BoundPlan
from dnnwrap.execution.streams.keeping import Counts
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.program import Signature
from dnnwrap.lowering.segment_table import SOURCE, TARGET

Chosen = slice | Counts  # some slots, and a slice where they follow each other


class Lockstep(NamedTuple):
    """The tables of such a push, with addresses that count from zero."""

    tables: Sequence["array[int]"]  # none where the plan need not run
    signature: Signature
    keeping: "array[int] | None"  # for the launch that moves the state on
    is_steady: bool  # the same tables serve the next push

    def in_slots(self, state: int, chosen: Chosen) -> "Lockstep":
        """A copy for these streams of the pool whose state lies there."""
        tables = [segment_table.in_slots(first, state, chosen) for first in self.tables[:1]]
        tables += [each[:] for each in self.tables[1:]]
        keeping = self.keeping and segment_table.in_slots(self.keeping, state, chosen)
        return Lockstep(tables, self.signature, keeping, self.is_steady)


@dataclass(frozen=True, slots=True)
class FastPush:
    """The short way for a steady push with one result, until its streams get any other.

    Its frames go uncounted, since they leave each stream in its phase. The caller keeps other
    pushes off its streams, and so off its tables.
    """

    name: str
    prepare: Preparer
    executor: Executor
    signature: Signature
    table: "array[int]"
    keeping: "array[int] | None"
    then: tuple[BoundPlan, list[int]] | None  # the launch of `keeping`
    first_row: int  # from a chunk's address to its window's
    counts: list[int]

    def run(self, x: Any) -> Any:
        """The result. None where the push must go the long way, which also names any fault."""
        table = self.table
        try:
            if not (prepared := self.prepare(x)):
                return None
        except Exception:  # each library has its own
            return None
        y, source, table[TARGET], stream = prepared
        table[SOURCE] = source = source + self.first_row
        if self.keeping:
            self.keeping[SOURCE] = source
        has_run = self.executor.rerun(self.name, self.signature, table, stream, self.then)
        return y if has_run else None
