"""A convolution task as a cuDNN operation graph."""

import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from dnnwrap.backends.cuda.cudnn.abi import Attr, DataType, Kind, Plain, Pointwise
from dnnwrap.backends.cuda.cudnn.descriptors import Descriptor, Shared, make
from dnnwrap.backends.cuda.cudnn.problems import pointwise_mode
from dnnwrap.base import arrays, dtypes
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import Window
from dnnwrap.lowering.tasks import Task, with_columns_as_channels
from dnnwrap.ops.conv import Conv

UIDS = {"x": 1, "weight": 2, "bias": 3, "residual": 4, "y": 5}  # stored plans hold these

_DATA_TYPES = {
    dtypes.FLOAT32: DataType.FLOAT,
    dtypes.FLOAT16: DataType.HALF,
    dtypes.BFLOAT16: DataType.BFLOAT16,
    dtypes.INT8: DataType.INT8,
    dtypes.INT32: DataType.INT32,
}


def restated(task: Task[Conv]) -> Task[Conv]:
    """The same sums over the same memory, in the form that cuDNN has the most engines for."""
    shape, conv = task.shape, task.op
    rows, columns = _trimmed(conv.rows, shape.rows), _trimmed(conv.columns, shape.columns)
    conv = replace(conv, rows=rows, columns=columns)
    return with_columns_as_channels(replace(task, op=conv, alignment=0))


def _trimmed(window: Window, length: int) -> Window:
    """Symmetric padding, wherever that gives the same outputs."""
    if window.before == window.after:
        return window
    symmetric = replace(window, after=window.before)
    return symmetric if symmetric.output_length(length) == window.output_length(length) else window


def build(
    owner: ExitStack, shared: Shared, task: Task[Conv], extra: Mapping[Attr, object]
) -> Descriptor:
    specs, tensors = task.operands, {}
    sums = DataType.INT32 if task.dtype == dtypes.INT8 else DataType.FLOAT
    for role, spec in specs.items():
        facts = (UIDS[role], spec.shape, _DATA_TYPES[spec.dtype], spec.pitch)
        is_fixed = role in ("weight", "bias")
        tensors[role] = shared.get(owner, _tensor, *facts) if is_fixed else _tensor(owner, *facts)
    # cuDNN's precompiled fusions are matched in this order only.
    epilogue = [(Pointwise.ADD, tensors[role]) for role in ("residual", "bias") if role in tensors]
    pointwise: list[tuple[Pointwise, Descriptor | None]] = [*epilogue]
    if activation := pointwise_mode(task):
        pointwise.append((Pointwise[activation], None))

    uids = itertools.count(UIDS["y"] + 1)
    results = [
        _tensor(owner, next(uids), specs["y"].shape, sums, virtual=True) for _ in pointwise
    ] + [tensors["y"]]
    geometry = shared.get(owner, _geometry, task.op.windows(), sums)
    operations = [_convolution(owner, geometry, tensors["x"], tensors["weight"], results[0])]
    for (mode, other), (x, y) in zip(pointwise, itertools.pairwise(results), strict=True):
        function = shared.get(owner, _function, mode, sums)
        operations.append(_pointwise(owner, function, x, other, y))
    return make(owner, Kind.OPERATIONGRAPH, {**extra, Attr.OPERATIONGRAPH_OPS: operations})


def _tensor(
    owner: ExitStack,
    uid: int,
    shape: Shape,
    data_type: DataType,
    pitch: int = 0,
    virtual: bool = False,
) -> Descriptor:
    batch, rows, columns, channels = shape
    pitch = pitch or channels
    attributes = {
        Attr.TENSOR_UNIQUE_ID: uid,
        Attr.TENSOR_DATA_TYPE: data_type,
        Attr.TENSOR_DIMENSIONS: (batch, channels, rows, columns),
        Attr.TENSOR_STRIDES: (rows * columns * pitch, 1, columns * pitch, pitch),
        Attr.TENSOR_BYTE_ALIGNMENT: arrays.ALIGNMENT,
        Attr.TENSOR_IS_VIRTUAL: virtual,
    }
    return make(owner, Kind.TENSOR, attributes)


def _geometry(owner: ExitStack, windows: tuple[Window, Window], sums: DataType) -> Descriptor:
    geometry = {
        Attr.CONVOLUTION_COMP_TYPE: sums,
        Attr.CONVOLUTION_CONV_MODE: Plain.CROSS_CORRELATION,
        Attr.CONVOLUTION_SPATIAL_DIMS: len(windows),
        Attr.CONVOLUTION_PRE_PADDINGS: [window.before for window in windows],
        Attr.CONVOLUTION_POST_PADDINGS: [window.after for window in windows],
        Attr.CONVOLUTION_DILATIONS: [window.dilation for window in windows],
        Attr.CONVOLUTION_FILTER_STRIDES: [window.stride for window in windows],
    }
    return make(owner, Kind.CONVOLUTION, geometry)


def _convolution(
    owner: ExitStack, geometry: Descriptor, x: Descriptor, weight: Descriptor, y: Descriptor
) -> Descriptor:
    attributes = {
        Attr.OPERATION_CONVOLUTION_FORWARD_X: x,
        Attr.OPERATION_CONVOLUTION_FORWARD_W: weight,
        Attr.OPERATION_CONVOLUTION_FORWARD_Y: y,
        Attr.OPERATION_CONVOLUTION_FORWARD_CONV_DESC: geometry,
        Attr.OPERATION_CONVOLUTION_FORWARD_ALPHA: 1.0,
        Attr.OPERATION_CONVOLUTION_FORWARD_BETA: 0.0,
    }
    return make(owner, Kind.OPERATION_CONVOLUTION_FORWARD, attributes)


def _function(owner: ExitStack, mode: Pointwise, sums: DataType) -> Descriptor:
    function: dict[Attr, object] = {
        Attr.POINTWISE_MODE: mode,
        Attr.POINTWISE_MATH_PREC: sums,
    }
    if mode is Pointwise.RELU_FWD:
        function[Attr.POINTWISE_NAN_PROPAGATION] = Plain.PROPAGATE_NAN
    return make(owner, Kind.POINTWISE, function)


def _pointwise(
    owner: ExitStack, function: Descriptor, x: Descriptor, other: Descriptor | None, y: Descriptor
) -> Descriptor:
    attributes = {
        Attr.OPERATION_POINTWISE_PW_DESCRIPTOR: function,
        Attr.OPERATION_POINTWISE_XDESC: x,
        Attr.OPERATION_POINTWISE_YDESC: y,
    }
    if other is not None:
        attributes[Attr.OPERATION_POINTWISE_BDESC] = other
    return make(owner, Kind.OPERATION_POINTWISE, attributes)
