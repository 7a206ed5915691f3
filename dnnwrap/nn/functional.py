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
from dnnwrap.base.tracers import untraced
from dnnwrap.execution.calls.static import StaticShapeCall
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.types import TensorType
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program
from dnnwrap.nn import geometry
from dnnwrap.nn.geometry import Ints, Padding
from dnnwrap.nn.transposed import Transposed
from dnnwrap.runtime import Runtime

_SPACES = {"1d": geometry.LINE, "2d": geometry.PLANE}
_WEIGHT_AXIS_NAMES = {
    "N": "out_channels",
    "H": "kernel",
    "W": "kernel",
    "C": "in_channels / groups",
}
_TRANSPOSED_AXIS_NAMES = _WEIGHT_AXIS_NAMES | {"N": "in_channels", "C": "out_channels / groups"}
_PROGRAMS_REMEMBERED = 1024


@untraced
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


@untraced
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


@untraced
def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: geometry.AnyActivation = None,
    residual: Any = None,
    out: Any = None,
    layout: str = "NCHW",
    out_layout: str | None = None,
    weight_layout: str = "IOHW",
    runtime: Runtime | None = None,
) -> Any:
    """activation(conv_transpose(input, weight) + bias + residual) in two dimensions."""
    layouts = (layout, out_layout, weight_layout)
    options = (stride, padding, dilation, groups, activation, output_padding, *layouts)
    return _convolve("conv_transpose2d", (input, weight, bias, residual), options, out, runtime)


@untraced
def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: geometry.AnyActivation = None,
    residual: Any = None,
    out: Any = None,
    layout: str = "NCL",
    out_layout: str | None = None,
    weight_layout: str = "IOL",
    runtime: Runtime | None = None,
) -> Any:
    """activation(conv_transpose(input, weight) + bias + residual) in one dimension."""
    layouts = (layout, out_layout, weight_layout)
    options = (stride, padding, dilation, groups, activation, output_padding, *layouts)
    return _convolve("conv_transpose1d", (input, weight, bias, residual), options, out, runtime)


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
    dims, _, dtype, _ = inputs[0].meta
    given = (len(dims), bias is not None, residual is not None)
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
    return runtimes.choose(runtime).execute(call, inputs, () if out is None else [out])[0]


def _hashable(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else repr(value)  # which no check accepts


@functools.lru_cache(_PROGRAMS_REMEMBERED, typed=True)
def _call(
    name: str, dtype: DType, weight_dims: Dims, given: tuple[int, bool, bool], *options: Any
) -> StaticShapeCall:
    """The option after the activation is `accumulate` or, if transposed, `output_padding`."""
    stride, padding, dilation, groups, activation, extra, layout, out_layout, weight_layout = (
        options
    )
    space, is_transposed = _SPACES[name[-2:]], "transpose" in name
    rank, has_bias, has_residual = given
    with checks.blamed(name):
        _check_dtype(dtype, is_transposed)
        weight_spec = _weight_spec(space, weight_layout, weight_dims, is_transposed)
        weight_shape = first, *kernel, depth = weight_spec.shape_from(weight_dims)
        channels = (first, depth * checks.integer("groups", groups))[:: 1 if is_transposed else -1]
        sizes = (*channels, kernel[: space.rank], stride, padding, dilation, groups)
        if is_transposed:
            transposed = Transposed.parse(space.rank, sizes, extra)
            conv = transposed.conv
        else:
            conv = geometry.accumulating(geometry.parse_conv(space.rank, *sizes), extra, dtype)
        source, result = space.io_specs(layout, out_layout, conv.in_channels)
        if rank == space.rank + 1:
            source, result = source.without_batch(), result.without_batch()
        activation = geometry.parse_activation(activation)
        if dtype == dtypes.INT8:
            geometry.check_is_exact(conv, activation)

    graph, io, bias, residual = Graph(), [source, weight_spec], None, None
    x = graph.input(TensorType(dtype, channels=conv.in_channels))
    weight = graph.input(TensorType.static(weight_shape, dtype))
    if has_bias:
        bias = graph.input(TensorType.static((1, 1, 1, conv.out_channels), dtypes.of_sums(dtype)))
        io.append(IOSpec("bias", "C", ("out_channels",), conv.out_channels))
    if is_transposed:
        y = transposed.add_to(graph, name, x, weight, bias)
    else:
        y = geometry.add_conv(graph, name, conv, (x, weight, bias, None), None)
    if has_residual:
        residual = graph.input(y.type)
        io.append(result.as_residual())
    graph.outputs = [geometry.add_epilogue(graph, name, y, residual, activation)]
    if dtype == dtypes.INT8:
        io = [
            replace(spec, integers=v.type.dtype) for spec, v in zip(io, graph.inputs, strict=True)
        ]
    return StaticShapeCall(Program(name, graph, [*io, result]))


def _check_dtype(dtype: DType, is_transposed: bool) -> None:
    if dtype not in dtypes.COMPUTED and (is_transposed or dtype != dtypes.INT8):
        allowed = "float16 or bfloat16" if is_transposed else "float16, bfloat16 or int8"
        raise InputError(
            f"the input has dtype {dtype}, but must have float32, {allowed}. Convert it, and the "
            "weight too."
        )


def _weight_spec(space: geometry.Space, layout: object, dims: Dims, is_transposed: bool) -> IOSpec:
    axes = (space.transposed_weight_axes if is_transposed else space.weight_axes)(layout)
    names = _TRANSPOSED_AXIS_NAMES if is_transposed else _WEIGHT_AXIS_NAMES
    spec = IOSpec("weight", axes, tuple(names[axis] for axis in axes))
    if len(dims) != len(axes) or 0 in dims:
        raise InputError(
            f"the weight has shape {tuple(dims)}, but it must have {len(axes)} axes, none of them "
            f"empty: ({', '.join(spec.axis_names)})."
        )
    return spec
