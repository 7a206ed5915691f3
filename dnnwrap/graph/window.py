"""How a convolution moves along one axis."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # zero padding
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

    def then(self, window: Window) -> "LengthRule":
        growth = window.before + window.after - window.extent + window.stride
        return LengthRule(self.offset + growth * self.stride, self.stride * window.stride)
