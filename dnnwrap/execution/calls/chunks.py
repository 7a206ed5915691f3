"""A model that takes audio in chunks of one length, as Whisper does. Each runs as an item."""

import sys
from collections.abc import Iterator, Sequence

from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.ends import Chunking
from dnnwrap.execution.calls.invocation import Dispatch
from dnnwrap.execution.calls.ragged import Item, RaggedProgram
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.lowering.program import Program
from dnnwrap.lowering.segment_table import Strides


class ChunkedProgram(RaggedProgram):
    """The last chunk is filled with silence, and the chunks' results are joined along time."""

    chunking: Chunking

    def __init__(self, program: Program, chunking: Chunking) -> None:
        super().__init__(program)
        super().check_length(chunking.span)
        self.chunking, self.shortest = chunking, 1
        is_pooled = any(output.is_per_item for output in self.outputs)
        self.longest = chunking.longest(1) if is_pooled else sys.maxsize
        for output in self.outputs:
            output.chunking = chunking

    def check_length(self, length: int) -> None:
        if not length:
            raise InputError(f"{self.program.name}: the input has no samples. Give at least one.")
        if length > self.longest:
            raise InputError(
                f"{self.program.name}: the input has {length} samples, but the model gives one "
                f"vector for a chunk of {self.chunking.size}. Split the input."
            )

    def in_chunks(self, length: int) -> tuple[int, int]:
        return self.chunking.count(length), self.chunking.span

    def chunks(self, item: Item, strides: Sequence[Strides]) -> list[Item]:
        (count, span), found = self.in_chunks(item[0].length), list[Item]()
        for number in range(count):
            start, own = number * self.chunking.size - self.chunking.margin, []
            for segment, steps in zip(item, strides, strict=True):
                valid = segment.valid // count
                own.append(
                    segment._replace(
                        source=segment.source + start * segment.row_stride,
                        length=span,
                        saved_rows=max(-start, 0),
                        silent_rows=max(start + span - segment.length, 0),
                        target=segment.target + number * valid * steps.target_row,
                        valid=valid,
                        written=valid if number < count - 1 else segment.written - number * valid,
                    )
                )
            found.append(own)
        return found or [item]  # which only clears its targets

    def dispatches(
        self, plans: PlanSource[P], items: Sequence[Item], strides: Sequence[Strides]
    ) -> Iterator[Dispatch[P]]:
        chunks = [each for item in items for each in self.chunks(item, strides)]
        return super().dispatches(plans, chunks, strides)
