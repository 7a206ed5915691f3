"""What every pass may ask of an op. The ops themselves are in dnnwrap.ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import ArrayMeta, Dims
from dnnwrap.base.errors import InputError
from dnnwrap.ir.types import Shape, TensorSpec, TensorType
from dnnwrap.ir.window import LengthRule, Window

Array = NDArray[Any]

_ONE_POSITION = Window(), Window()


@dataclass(frozen=True)
class Op:
    """The defaults describe an op that makes each pixel of y from the same pixel of x."""

    name: ClassVar[str]  # in stored keys, so it outlives a rename of the class

    # How it reads time.
    padding_value: ClassVar[float] = 0.0  # that its windows want around an item

    # How it fuses.
    takes_epilogue: ClassVar[bool] = True
    is_in_place: ClassVar[bool] = False  # it has no x, and writes part of an earlier op's y
    writes_halo: ClassVar[bool] = False  # whatever runs it can fill the halo of its result too

    # How it is tuned.
    convolves: ClassVar[bool] = False  # `providers` says who may run it, and a search tunes it
    is_timed: ClassVar[bool] = True
    scratch: ClassVar[tuple[str, ...]] = ()  # those of its parameters that only it uses

    @property
    def label(self) -> str:
        """For people."""
        return self.name.replace("_", " ")

    @property
    def details(self) -> str:
        """For a reader of the search log."""
        return ""

    @property
    def inputs(self) -> Sequence[str]:
        """The roles of its operands in a graph."""
        return ("x",)

    @property
    def outputs(self) -> Sequence[str]:
        return ("y",)

    @property
    def reads_table(self) -> bool:
        """Whether it takes the segment table on packed items."""
        return self.reads_lengths

    @property
    def reads_lengths(self) -> bool:
        """Whether it must know where each packed item ends, and not only find padding there."""
        return False

    @property
    def has_own_table(self) -> bool:
        """Whether that is not the table which the first launch has left for all."""
        return False

    @property
    def halo(self) -> int:
        """The rows of padding that it needs between the packed items of x."""
        window = self.windows()[0]
        return max(window.before, window.after)

    @property
    def halo_value(self) -> float | None:
        """What it leaves between the packed items of y."""
        return None

    @property
    def least_size(self) -> tuple[int, int]:
        """The rows and the columns of x that it needs, whatever its result's size."""
        return 0, 0

    @property
    def copied_rows(self) -> int:
        """The most rows at each end of x that its padding can copy."""
        return 0

    @property
    def most_rows(self) -> int | None:
        return None

    @property
    def fan_in(self) -> int:
        """The multiply-adds of one output."""
        return 0

    @property
    def rounding_error(self) -> float:
        """Relative, where the caller has allowed more than that of the dtype."""
        return 0.0

    @property
    def is_side_output(self) -> bool:
        """Whether x's producer may compute it, and must still store x."""
        return False

    @property
    def takes_views(self) -> bool:
        """Whether its tensors may have a pitch. A residual always may."""
        return False

    @property
    def adopts_epilogue(self) -> bool:
        """Whether it only moves x, and so can apply the epilogue of x's producer on the way."""
        return False

    @property
    def strided_dims(self) -> Sequence[Dims]:
        """Where it takes any strides: the caller's axes of its inputs, then of its results."""
        return ()

    def windows(self) -> tuple[Window, Window]:
        """What one output reads along the rows and along the columns.

        Where it upsamples, the window moves over the upsampled rows.
        """
        return _ONE_POSITION

    def rules(self) -> tuple[LengthRule, LengthRule]:
        """Its result's rows and columns, from those of x."""
        rows, columns = self.windows()
        return LengthRule.of(rows), LengthRule.of(columns)

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        """The type of its results. Raises InputError. Weights are not among the `others`."""
        return x

    def output_shape(self, x: Shape) -> Shape:
        return self.infer(TensorType.static(x, dtypes.FLOAT32)).shape

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        """Its operands other than x and its epilogue's, where x holds at most so many items."""
        return {}

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        """All that it reads and writes, by role."""
        y = self.infer(TensorType.static(x.shape, x.dtype))
        results = dict.fromkeys(self.outputs, TensorSpec(y.shape, y.dtype))
        return {"x": x, **self.parameters(x, items), **results}

    def lowered(self, x: TensorType) -> "Op":
        """The op that backends run for it, where fusion has left it by itself."""
        return self

    def with_strides(self, tensors: Sequence[ArrayMeta]) -> "Op":
        """The same, for an op with `strided_dims`."""
        raise NotImplementedError

    def without_size(self) -> "Op":
        """What its tuning depends on, beside the size class."""
        return self

    def reference(self, x: Array, **parameters: Array) -> Array:
        """A new array from (items, rows, columns, channels) in float32, each item by itself."""
        raise NotImplementedError


def with_channels(x: TensorType, channels: int) -> TensorType:
    """For an op that takes only this many."""
    if x.channels == channels:
        return x
    if x.channels is not None:
        raise InputError(f"it receives {x.channels} channels, but takes {channels}.")
    return x._replace(channels=channels)


def check_aligned(x: TensorType, other: TensorType) -> None:
    """For an op that joins branches pixel by pixel, whatever the input's size."""
    for axis, own, theirs in (
        ("frames", x.rows, other.rows),
        ("columns", x.columns, other.columns),
    ):
        if own != theirs:
            raise InputError(
                f"for an input of size n, one of its inputs has {own} {axis}, but another has "
                f"{theirs}. Make their strides and padding agree, crop one, or pad the input to a "
                "multiple of the strides."
            )


def numbered(role: str, count: int) -> list[str]:
    return [role, *(f"{role}{number}" for number in range(1, count))]
