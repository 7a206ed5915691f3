"""What the axes of a model's input may be, and the sizes at which the file is followed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.importers.building.builder import WITH_TIME, Builder
from dnnwrap.importers.building.tensors import Size
from dnnwrap.importers.onnx.file import Node
from dnnwrap.importers.onnx.importer import OF_SHAPES, Evaluator
from dnnwrap.importers.onnx.values import Known
from dnnwrap.importers.yaml import limits

_LONGER_THAN_ANY_WINDOW = 2 * limits.MAX_SPAN
# Beyond the shortest: each length up to a point, and then a few up to 17 minutes of audio.
_LENGTHS = np.concatenate([np.arange(2048), np.geomspace(2048, 1 << 24, 128).astype(np.int64)])
_BATCHES = (*range(1, 61), 1 << 16)
_MOST_SEARCHED = 64  # nodes, for the weights that tell a number of channels


@dataclass(frozen=True)
class Layout:
    axes: str
    sizes: tuple[int | None, ...]  # None where any will do
    has_time: bool

    @property
    def time_axis(self) -> int | None:
        return self.axes.index("H") if self.has_time else None

    def builder(self, dtype: DType, shortest: dict[str, int] | None = None) -> Builder:
        """Without the shortest rows and columns, its samples are long enough for any model."""
        least = shortest or dict.fromkeys("HW", _LONGER_THAN_ANY_WINDOW)
        shuffled = np.random.default_rng(0).permutation(_LENGTHS)
        free = {
            "N": np.resize(_BATCHES, len(_LENGTHS)),
            "H": least["H"] + _LENGTHS,
            "W": least["W"] + shuffled,
        }
        given = dict(zip(self.axes, self.sizes, strict=True))
        shape: list[Size] = [size or free[axis] for axis, size in given.items()]
        limits.check_frame(given.get("C") or 1, given.get("W"))
        builder = Builder(self.axes, shape, dtype, self.has_time)
        if not self.has_time:  # padding and pools may be right only at the file's own size
            builder.source = replace(builder.source, height=given["H"], width=given["W"])
        return builder


def layouts(constants: Evaluator, root: str, time_axis: int | None) -> list[Layout]:
    """Those with time come first. Raises InputError if there are none."""
    dtype, shape = constants.file.described(root)
    what = f"its input {checks.shown(root)}"
    if dtype is not None and dtype not in dtypes.FLOATS:
        raise InputError(f"{what} is {dtype}, and a model's holds floats")
    if shape is not None and len(shape) not in WITH_TIME:
        raise InputError(f"{what} has {len(shape)} axes, and a model's has two to four")
    found: list[Layout] = []
    for rank in (3, 4, 2) if shape is None else [len(shape)]:
        sizes = [size if isinstance(size, int) else None for size in shape or [""] * rank]
        found += (in_time := [*_in_time(constants, root, sizes, time_axis)])
        if rank == 4 and time_axis is None and not in_time:
            found += _of_images(constants, root, sizes)
    if found:
        return sorted(found, key=lambda each: not each.has_time)
    shown = "an unknown shape" if shape is None else f"shape {checks.shown(tuple(shape))}"
    if time_axis is None:
        raise InputError(
            f"{what} has {shown}, which does not settle its time axis. Name that with time_axis= "
            "(--time-axis)"
        )
    raise InputError(
        f"time_axis is {time_axis}, and {what} has {shown}. The batch comes first, and the file "
        "must fix the frequencies. Of four axes, the second is a single channel"
    )


def _in_time(
    constants: Evaluator, root: str, sizes: list[int | None], time_axis: int | None
) -> Iterator[Layout]:
    for axes in WITH_TIME[len(sizes)]:
        given, at = dict(zip(axes, sizes, strict=True)), axes.index("H")
        is_time = given["H"] is None if time_axis is None else time_axis in (at, at - len(axes))
        if is_time and given.get("W", 1):
            for channels in [own] if (own := given.get("C", 1)) else _channels(constants, root):
                chosen = given | {"H": None, "C": channels}
                if "W" not in axes or channels == 1:
                    yield Layout(axes, tuple(chosen[axis] for axis in axes), True)


def _of_images(constants: Evaluator, root: str, sizes: list[int | None]) -> Iterator[Layout]:
    batch, second, *others = sizes
    for channels in [second] if second else _channels(constants, root):
        yield Layout("NCHW", (batch, channels, *others), False)
    if sizes[-1]:
        yield Layout("NHWC", tuple(sizes), False)


def _channels(constants: Evaluator, root: str) -> list[int]:
    """What the nearest weights take. A wrong guess fails to import, or refuses its input."""
    consumers, found = constants.file.consumers, dict[int, None]()
    nodes = list(consumers[root])
    for place, node in enumerate(nodes):  # which grows
        if place == _MOST_SEARCHED:
            break
        if count := _taken_by(constants, node):
            found[count] = None
        elif node.op not in OF_SHAPES:
            nodes += [n for name in node.outputs for n in consumers[name] if n not in nodes]
    return list(found)[:4]


def _taken_by(constants: Evaluator, node: Node) -> int | None:
    is_dense = node.op in ("Conv", "ConvTranspose", "MatMul") and len(node.inputs) > 1
    weight = constants.value(node.inputs[1]) if is_dense else None
    if not isinstance(weight, Known) or len(weight.shape) < 2:
        return None
    return (
        weight.shape[1] * node.attributes.get("group", 1) if node.op == "Conv" else weight.shape[0]
    )
