"""The part of a file between one tensor and some others, imported on the axes that fit it."""

from collections.abc import Sequence
from typing import NamedTuple

from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.importers.building.builder import Builder, are_compatible, in_order
from dnnwrap.importers.building.tensors import Step, Tensor
from dnnwrap.importers.onnx.file import Node
from dnnwrap.importers.onnx.importer import Evaluator, Importer
from dnnwrap.importers.onnx.layouts import Layout, layouts
from dnnwrap.importers.onnx.values import Missing
from dnnwrap.ir.window import LengthRule
from dnnwrap.lowering.io_spec import IOSpec

# An exporter widens these, and we do that within them. So they count as what they read does.
_SUMMED_IN_FLOAT32 = ("mean", "std", "mean_std", "variance", "layernorm", "rmsnorm", "groupnorm")


class Imported(NamedTuple):
    builder: Builder
    results: list[tuple[Step, IOSpec]]


class _Stopped(InputError):
    def __init__(self, reason: str, progress: int) -> None:
        super().__init__(reason)
        self.progress = progress


def imported(
    constants: Evaluator,
    root: str,
    outputs: Sequence[str],
    time_axis: int | None,
    dtype: DType | None,
) -> Imported:
    """Raises InputError, with a reason that has no full stop."""
    nodes = constants.file.between([root], outputs)
    # The first import finds the layout, the dtype and the shortest input.
    found, stops = dict[int | None, tuple[Layout, Importer]](), list[_Stopped]()
    for layout in layouts(constants, root, time_axis):
        if layout.time_axis not in found and (layout.has_time or not found):
            try:
                importer = Importer(constants, root, layout.builder(dtypes.FLOAT32))
                _followed(importer, nodes, outputs)
                found[layout.time_axis] = layout, importer
            except _Stopped as stop:
                stops.append(stop)
    if not found:
        reason = str(max(stops, key=lambda stop: stop.progress))
        shape = constants.file.declared(root).shape or []
        if len(shape) == 3 and all(isinstance(size, str) for size in shape[1:]):
            reason += ". If an axis of its input is frequencies, the file must fix their number"
        raise InputError(reason)
    if len(found) > 1:
        raise InputError(
            f"time could be axis {' or '.join(map(str, found))} of its input "
            f"{checks.shown(root)}. Name it with time_axis= (--time-axis)"
        )
    [(layout, first)] = found.values()
    # The second has the short inputs too, at which the file might do something else.
    builder = layout.builder(dtype or _own_dtype(first, outputs), _shortest(first))
    return Imported(builder, _followed(Importer(constants, root, builder), nodes, outputs))


def _followed(
    importer: Importer, nodes: Sequence[Node], outputs: Sequence[str]
) -> list[tuple[Step, IOSpec]]:
    for node in nodes:
        importer.add(node)
    progress, results = sum(isinstance(x, Tensor) for x in importer.values.values()), []
    for name in outputs:
        y, what = importer.value(name), f"at its output {checks.shown(name)}"
        if isinstance(y, Missing):
            raise _Stopped(y.reason, progress)
        if not isinstance(y, Tensor):
            raise _Stopped(f"{what}, it gives sizes, a mask or a split axis", progress)
        try:
            results.append(importer.builder.result(y, name if len(outputs) > 1 else "output"))
        except InputError as error:
            raise _Stopped(f"{what}, {error}", progress) from None
    if not are_compatible([step for step, _ in results]):
        raise _Stopped("it adds a table of positions, so it can have only one output", progress)
    return results


def _own_dtype(importer: Importer, outputs: Sequence[str]) -> DType:
    """One that is as exact as each in which the file computes."""

    def of(step: Step) -> DType:
        while step.op in _SUMMED_IN_FLOAT32 or step not in importer.step_dtypes:
            step = step.inputs[0]
        return importer.step_dtypes[step]

    steps = in_order([importer.value(name).step for name in outputs])
    used = {*map(of, steps)} or {importer.dtypes[name] for name in outputs}
    if dtypes.FLOAT64 in used:
        raise InputError("it computes in float64. Pass dtype='float32' to accept less")
    return used.pop() if len(used) == 1 else dtypes.FLOAT32


def _shortest(importer: Importer) -> dict[str, int]:
    """The least rows and columns at which no tensor is empty."""
    types = [x.step.type for x in importer.values.values() if isinstance(x, Tensor)]
    rules = {"H": [each.rows for each in types], "W": [each.columns for each in types]}
    return {
        axis: max([1, *(n.shortest_input(1) for n in sizes if isinstance(n, LengthRule))])
        for axis, sizes in rules.items()
    }
