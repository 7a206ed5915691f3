"""The input rows that an output depends on. Windows and streams rest on this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dnnwrap.ir.window import LengthRule, Rational, Window


@dataclass(frozen=True)
class ReceptiveField:
    """Output j depends on the input's rows from j * step - before to j * step + after."""

    rule: LengthRule
    before: Rational
    after: Rational
    shortest: int  # input that has any output
    unit: int  # a part of the input must start at a multiple of this
    # Padding that copies rows reads so many at the input's start, and so many at either end.
    head: int = 0
    edge: int = 0

    @classmethod
    def of(cls, window: Window) -> "ReceptiveField":
        rule, after = LengthRule.of(window), window.extent - 1 - window.before
        return cls(rule, window.before, after, window.shortest_input(), window.stride)

    @property
    def alignment(self) -> int:
        """The outputs in a unit."""
        return self.first_output(self.unit)

    @property
    def least_streamed(self) -> int:
        """The frames before which no output of a stream is final."""
        return max(self.shortest, self.head)

    def first_output(self, start: int) -> int:
        """Of the part of the input that starts here, counted in the whole."""
        return start // self.rule.step

    def outputs(self, length: int) -> int:
        return self.rule(length) if length >= self.shortest else 0

    def outputs_of_each(self, lengths: list[int]) -> list[int]:
        rule, shortest = self.rule, self.shortest
        if rule.inner:
            return list(map(self.outputs, lengths))
        scale, offset, stride = rule.scale, rule.offset, rule.stride
        return [(scale * n + offset) // stride if n >= shortest else 0 for n in lengths]

    def final_outputs(self, length: int) -> int:
        """How many outputs no later row can change."""
        settled = -((self.after - length) // self.rule.step)
        return max(0, min(self.outputs(length), settled)) if length >= self.head else 0

    def span(self, first: int, end: int, length: int) -> tuple[int, int]:
        return joint_span([(self, range(first, end))], length)


def joint_span(wanted: Sequence[tuple[ReceptiveField, range]], length: int) -> tuple[int, int]:
    """Rows that, run as an input by themselves, give these rows of each output.

    Other outputs may have read padding in place of rows, and must be dropped.
    """
    common = wanted[0][0]
    unit, least = common.unit, max(common.shortest, common.edge)
    first = min(rows.start * field.rule.step - field.before for field, rows in wanted)
    last = max((rows.stop - 1) * field.rule.step + field.after for field, rows in wanted)
    start = max(0, min(first, length - least)) // unit * unit
    return start, min(max(math.floor(last) + 1, start + least), length)


def longest_span(fields: Sequence[ReceptiveField]) -> int:
    """The most rows that one unit of all these outputs needs. Each further unit adds its own."""
    unit, least = fields[0].unit, max(fields[0].shortest, fields[0].edge)
    lead = max(-(-each.before // unit) * unit for each in fields)
    rest = max(math.floor(unit - each.rule.step + each.after) + 1 for each in fields)
    return max(lead + rest, least + unit - 1)
