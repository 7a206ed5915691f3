"""How a window moves along one axis, and what follows for lengths."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def extent(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    def output_length(self, length: int) -> int:
        return (length + self.before + self.after - self.extent) // self.stride + 1

    def shortest_input(self, outputs: int = 1) -> int:
        return max(1, (outputs - 1) * self.stride + self.extent - self.before - self.after)


@dataclass(frozen=True)
class LengthRule:
    """The length after any chain of windows, which is always (length + offset) // stride."""

    offset: int = 0
    stride: int = 1

    def __call__(self, length: int) -> int:
        return (length + self.offset) // self.stride

    def __str__(self) -> str:
        grown = f"n {'-' if self.offset < 0 else '+'} {abs(self.offset)}" if self.offset else "n"
        return grown if self.stride == 1 else f"({grown}) // {self.stride}"

    def shortest_input(self, outputs: int) -> int:
        return outputs * self.stride - self.offset

    def then(self, window: Window) -> "LengthRule":
        growth = window.before + window.after - window.extent + window.stride
        return LengthRule(self.offset + growth * self.stride, self.stride * window.stride)


@dataclass(frozen=True)
class ReceptiveField:
    """Output j depends on the input's rows from j * stride - before to j * stride + after."""

    rule: LengthRule
    before: int
    after: int
    shortest: int  # input that has any output

    @classmethod
    def of(cls, window: Window) -> "ReceptiveField":
        after = window.extent - 1 - window.before
        return cls(LengthRule().then(window), window.before, after, window.shortest_input())

    def outputs(self, length: int) -> int:
        return self.rule(length) if length >= self.shortest else 0

    def outputs_of_each(self, lengths: list[int]) -> list[int]:
        offset, stride, shortest = self.rule.offset, self.rule.stride, self.shortest
        return [(length + offset) // stride if length >= shortest else 0 for length in lengths]

    def final_outputs(self, length: int) -> int:
        """How many outputs no later row can change."""
        return max(0, min(self.outputs(length), (length - 1 - self.after) // self.rule.stride + 1))

    def span(self, first: int, end: int, length: int) -> tuple[int, int]:
        """Rows that, run as an input by themselves, give the outputs from `first` up to `end`.

        Their first output is the whole input's number `start // stride`. Outputs outside the
        range may have read padding in place of rows, and must be dropped.
        """
        stride = self.rule.stride
        start = max(0, min(first * stride - self.before, length - self.shortest)) // stride * stride
        stop = max((end - 1) * stride + self.after + 1, start + self.shortest)
        return start, min(stop, length)

    def longest_span(self, outputs: int) -> int:
        stride = self.rule.stride
        lead = -(-self.before // stride) * stride
        return max(lead + self.after + 1, self.shortest + stride - 1) + (outputs - 1) * stride
