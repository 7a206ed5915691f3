"""Convolution as a function. Its weights are read anew on every call."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from dnnwrap import runtime as runtimes
from dnnwrap.base import arrays, checks, dtypes
from dnnwrap.base.arrays import Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.static import StaticShapeCall
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.types import TensorType
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program
from dnnwrap.nn import geometry
from dnnwrap.nn.geometry import Ints, Padding
from dnnwrap.runtime import Runtime

_SPACES = {"conv1d": geometry.LINE, "conv2d": geometry.PLANE}
_WEIGHT_AXIS_NAMES = {
    "N": "out_channels",
    "H": "kernel",
    "W": "kernel",
    "C": "in_channels / groups",
}
_PROGRAMS_REMEMBERED = 1024


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: geometry.AnyActivation = None,
    residual: Any = None,
    out: Any = None,
    layout: str = "NCHW",
    out_layout: str | None = None,
    weight_layout: str = "OIHW",
    accumulate: object = None,
    runtime: Runtime | None = None,
) -> Any:
    """activation(conv(input, weight) + bias + residual) in two dimensions, in input's dtype."""
    layouts = (layout, out_layout, weight_layout)
    options = (stride, padding, dilation, groups, activation, accumulate, *layouts)
    return _convolve("conv2d", (input, weight, bias, residual), options, out, runtime)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: geometry.AnyActivation = None,
    residual: Any = None,
    out: Any = None,
    layout: str = "NCL",
    out_layout: str | None = None,
    weight_layout: str = "OIL",
    accumulate: object = None,
    runtime: Runtime | None = None,
) -> Any:
    """activation(conv(input, weight) + bias + residual) in one dimension, in input's dtype."""
    layouts = (layout, out_layout, weight_layout)
    options = (stride, padding, dilation, groups, activation, accumulate, *layouts)
    return _convolve("conv1d", (input, weight, bias, residual), options, out, runtime)


def _convolve(
    name: str,
    operands: tuple[Any, Any, Any, Any],
    options: tuple[Any, ...],
    out: Any,
    runtime: Runtime | None,
) -> Any:
    x, weight, bias, residual = operands
    if weight is None:
        raise InputError(f"{name}: the weight is None, but must be an array.")
    inputs = [arrays.view(x), arrays.view(weight)]
    inputs += [arrays.view(each) for each in (bias, residual) if each is not None]
    dtype, given = inputs[0].meta[2], (bias is not None, residual is not None)
    try:
        call = _call(name, dtype, inputs[1].meta[0], given, *options)
    except TypeError:  # a list cannot be a key
        call = _call(name, dtype, inputs[1].meta[0], given, *map(_hashable, options))
    for spec, view in zip(call.program.io, inputs, strict=False):
        if view.meta[2] != dtype and not (spec.integers and view.meta[2] == spec.integers):
            cure = f"Convert it to {spec.integers}." if spec.integers else "Convert one of them."
            raise InputError(
                f"{name}: the {spec.name} has dtype {view.meta[2]}, but the input has {dtype}. "
                f"{cure}"
            )
    return runtimes.choose(runtime).execute(call, inputs, out)[0]


def _hashable(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else repr(value)  # which no check accepts


@functools.lru_cache(_PROGRAMS_REMEMBERED, typed=True)
def _call(
    name: str, dtype: DType, weight_dims: Dims, given: tuple[bool, bool], *options: Any
) -> StaticShapeCall:
    stride, padding, dilation, groups, activation, accumulate, *layouts = options
    space, (layout, out_layout, weight_layout) = _SPACES[name], layouts
    with checks.blamed(name):
        if dtype not in (*dtypes.COMPUTED, dtypes.INT8):
            raise InputError(
                f"the input has dtype {dtype}, but must have float32, float16, bfloat16 or int8. "
                "Convert it, and the weight too."
            )
        axes = space.weight_axes(weight_layout)
        weight_spec = IOSpec("weight", axes, tuple(_WEIGHT_AXIS_NAMES[axis] for axis in axes))
        if len(weight_dims) != len(axes) or 0 in weight_dims:
            raise InputError(
                f"the weight has shape {tuple(weight_dims)}, but it must have {len(axes)} axes, "
                f"none of them empty: ({', '.join(weight_spec.axis_names)})."
            )
        outputs, *kernel, depth = weight_spec.shape_from(weight_dims)
        inputs = depth * checks.integer("groups", groups)
        conv = geometry.parse_conv(
            space.rank, inputs, outputs, kernel[: space.rank], stride, padding, dilation, groups
        )
        conv = geometry.accumulating(conv, accumulate, dtype)
        source, result = space.io_specs(layout, out_layout, inputs)
        activation = geometry.parse_activation(activation)
        if dtype == dtypes.INT8:
            geometry.check_is_exact(conv, activation)

    graph, sums = Graph(), dtypes.of_sums(dtype)
    x = graph.input(TensorType(dtype, channels=inputs))
    weight, bias, residual = graph.input(TensorType.static(conv.weight_shape, dtype)), None, None
    io = [source, weight_spec]
    if given[0]:
        bias = graph.input(TensorType.static((1, 1, 1, outputs), sums))
        io.append(IOSpec("bias", "C", ("out_channels",), outputs))
    if given[1]:
        residual = graph.input(conv.infer(x.type))
        io.append(result.as_residual())
    graph.outputs = [geometry.add_conv(graph, name, conv, (x, weight, bias, residual), activation)]
    if dtype == dtypes.INT8:
        io = [
            replace(spec, integers=v.type.dtype) for spec, v in zip(io, graph.inputs, strict=True)
        ]
    return StaticShapeCall(Program(name, graph, [*io, result]))
