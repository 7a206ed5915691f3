"""A model that takes audio in chunks of one length, as Whisper does. Each runs as an item."""

import sys
from collections.abc import Iterator, Sequence

from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.invocation import Dispatch
from dnnwrap.execution.calls.ragged import Item, RaggedProgram
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.lowering.program import Program
from dnnwrap.lowering.segment_table import Strides


class ChunkedProgram(RaggedProgram):
    """The last chunk is filled with silence, and the chunks' results are joined along time."""

    def __init__(self, program: Program, chunk: int) -> None:
        super().__init__(program)
        super().check_length(chunk)
        self.chunk, self.shortest = chunk, 1
        is_pooled = any(output.is_per_item for output in self.outputs)
        self.longest = chunk if is_pooled else sys.maxsize
        for output in self.outputs:
            output.chunk = chunk

    def check_length(self, length: int) -> None:
        if not length:
            raise InputError(f"{self.program.name}: the input has no samples. Give at least one.")
        if length > self.longest:
            raise InputError(
                f"{self.program.name}: the input has {length} samples, but the model gives one "
                f"vector for a chunk of {self.chunk}. Split the input."
            )

    def in_chunks(self, length: int) -> tuple[int, int]:
        return -(length // -self.chunk), self.chunk

    def chunks(self, item: Item, strides: Sequence[Strides]) -> list[Item]:
        count, _ = self.in_chunks(item[0].length)
        sounding, found = item[0].length - item[0].silent_rows, list[Item]()
        for number in range(count):
            start, own = number * self.chunk, []
            for segment, steps in zip(item, strides, strict=True):
                valid = segment.valid // count
                own.append(
                    segment._replace(
                        source=segment.source + start * segment.row_stride,
                        length=self.chunk,
                        silent_rows=max(start + self.chunk - sounding, 0),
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
