"""A PyTorch module as a model of our own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.importers.building.builder import WITH_TIME
from dnnwrap.importers.building.tensors import Step, Tensor, is_fixed
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.model import Model
from dnnwrap.runtime import Runtime
from dnnwrap.torch import modules
from dnnwrap.torch.aten import regions, tracing
from dnnwrap.torch.aten.importer import Importer, reason
from dnnwrap.torch.aten.nodes import DTYPES, Module, Node, name_of, value_of
from dnnwrap.torch.aten.sizes import Sizes
from dnnwrap.torch.aten.snapshot import Snapshot
from dnnwrap.torch.weights import ORIGIN

_BATCH = 3  # whatever the example's, since PyTorch takes a size of one as fixed


class _Stopped(InputError):
    def __init__(self, node: Node, error: InputError) -> None:
        op = name_of(node) if "::" in name_of(node) else f"aten::{name_of(node)}"
        super().__init__(f"cannot convert {op} at {node.meta.get('line')}: {reason(error)}")
        self.node = node


def convert(
    module: Module, example: Any, time_axis: int | None = -1, runtime: Runtime | None = None
) -> Model:
    """A model with the module's own axes, and a copy of its weights. See docs/pytorch.md."""
    modules.check(module)
    chosen, name = runtimes.choose(runtime), type(module).__name__
    with checks.blamed(name), tracing.LOCK:
        layouts = _layouts(example, time_axis)
        if why := modules.why_watched(module):
            cure = " Call eval() first." * why.endswith("training mode")
            raise InputError(f"{why}, which a converted model cannot follow.{cure}")
        x = example[:1].expand(_BATCH, *example.shape[1:]).contiguous()
        free = "NH" if time_axis is not None else "NHW"
        fixed = [dim for dim, axis in enumerate(layouts[0]) if axis not in free]
        try:
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                # The copy lets it work in place on its input.
                call, snapshot = lambda x: module.forward(x.clone()), Snapshot(module)
                trace = tracing.trace(module, call, [x], snapshot, fixed)
            importer, results = _imported(trace, layouts, time_axis is not None)
            model = importer.builder.model(name, results, [x], chosen, ORIGIN)
            _check_guards(trace, model)
        except InputError as error:
            raise InputError(
                f"{reason(error)}. Convert a part of the module, or use accelerate, which leaves "
                "the rest to PyTorch."
            ) from error.__cause__
    return model


def _layouts(example: Any, time_axis: object) -> list[str]:
    """What the input's axes may be."""
    if not isinstance(example, torch.Tensor) or example.dtype not in DTYPES:
        found = example.dtype if isinstance(example, torch.Tensor) else type(example).__name__
        raise InputError(
            f"the example must be one tensor of float32, float16 or bfloat16, not {found}."
        )
    rank, shape = example.ndim, tuple(example.shape)
    if not 2 <= rank <= 4 or 0 in shape:
        raise InputError(f"the example has shape {shape}. Give a batch, with two to four axes.")
    if time_axis is None:
        if rank != 4:
            raise InputError(f"without time, the example must be images in NCHW, not of {shape}.")
        return ["NCHW"]
    axis = checks.integer("time_axis", time_axis, least=-rank)
    found = [axes for axes in WITH_TIME[rank] if axes.index("H") in (axis, axis + rank)]
    if not found or (rank == 4 and shape[1] > 1):
        raise InputError(
            f"time_axis is {axis}, and the example has shape {shape}. The batch comes first, and "
            "a spectrogram has one channel. For images, pass time_axis=None."
        )
    if shape[axis] < 2:
        raise InputError(f"the example has shape {shape}. Give one with several steps of time.")
    return found


def _imported(
    trace: tracing.Trace, layouts: list[str], has_time: bool
) -> tuple[Importer, list[tuple[Step, IOSpec]]]:
    """On whichever axes lead to the end. Otherwise, the error of those that came furthest."""
    graph, stops = trace.graph, []
    [root], uniform = graph.inputs, regions.uniform_in(graph)
    for axes in layouts:
        if is_fixed(size := graph.sizes(value_of(root).shape[axes.index("H")])):
            raise InputError(f"it takes no length but {size}{_first_guard(trace)}")
        importer = Importer(graph, uniform, root, axes, value_of(root).dtype, has_time)
        try:
            for node in graph.graph.nodes:
                with _blamed(node):
                    if graph.written_by(node):
                        raise InputError("it writes to a tensor that is read in another way too")
                    read = importer.values.keys() & node.all_input_nodes
                    is_tensor = isinstance(value_of(node), torch.Tensor | list | tuple)
                    if is_tensor and node.op != "output" and read:
                        importer.add(node)
            return importer, list(_results(trace, importer))
        except _Stopped as stop:
            stops.append(stop)
    raise max(stops, key=lambda stop: stop.node)


def _results(trace: tracing.Trace, importer: Importer) -> Iterator[tuple[Step, IOSpec]]:
    """Those that depend on the input, named by their keys or their places."""
    [leaves] = trace.graph.graph.output_node().args
    places = pytree.tree_unflatten(range(len(leaves)), trace.structure)
    found = {
        "_".join(re.findall(r"\w+", pytree.keystr(path))): leaves[index]
        for path, index in pytree.tree_flatten_with_path(places)[0]
        if isinstance(importer.values.get(leaves[index]), Tensor)
    }
    if not found:
        raise InputError("none of its results depends on the input")
    for key, node in found.items():
        name = "output" if len(found) == 1 else f"output{key}" if key[:1].isdigit() else key
        with _blamed(node):
            yield importer.builder.result(importer.values[node], name)


def _check_guards(trace: tracing.Trace, model: Model) -> None:
    """The forward must take the same path at each length that the model takes."""
    axes, least = model.interface.source.axes, model.dense_call().program.shortest
    lengths = np.concatenate([np.arange(1 << 13), 1 << np.arange(13, 31)])
    samples = {
        symbol: lengths + least["HW".index(axes[dim])] if dim else np.array(size.node.hint)
        for symbol, (size, _, dim) in trace.graph.symbols.items()
    }
    for guard in trace.branches:
        holds = Sizes(samples).evaluated(guard.expr) if guard.expr.free_symbols <= {*samples} else 1
        if not np.all(holds):
            raise InputError(f"its forward branches on the length, at {_place(guard)}")


def _first_guard(trace: tracing.Trace) -> str:
    return f", by {_place(trace.branches[0])}" if trace.branches else ""


def _place(guard: Any) -> str:
    frame = guard.sloc.framework_loc
    return f"{frame.filename}:{frame.lineno}" if hasattr(frame, "lineno") else str(frame)


@contextmanager
def _blamed(node: Node) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _Stopped(node, error) from None
