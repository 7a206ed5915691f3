"""One or two dense convolutions of few channels on sm_90, on a tile of x that is loaded once."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Pass, Tunable
from dnnwrap.backends.cuda.kernels.narrow.layers import MOST_TABLES, Layer, Layers, layers_of
from dnnwrap.backends.cuda.kernels.narrow.tiling import TABLE, Knobs, Tiling, likely_fastest, tiling
from dnnwrap.backends.cuda.kernels.output import OutputArgs
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem
from dnnwrap.ops.padding import Padding

_SOURCE = Path(__file__).with_suffix(".cu")
_MOST_ALONE = 128  # channels. A wider convolution by itself is bound by its arithmetic.
_FEWEST_ALONE = 128  # pixels for each multiprocessor. With fewer, its weights take the time.


class _Grid(NamedTuple):
    columns: int
    padding: int
    reciprocal: int


class _Inlet(NamedTuple):
    tables: Annotated[Sequence[args.Pointer], "MOST_TABLES"]
    packing: args.Packing
    length: int
    before: int
    after: int
    rows: int


class _Layer(NamedTuple):
    taps: int
    kernel_columns: int
    first_line: int
    column_step: int
    row_step: int
    rows_before: int


class _Args(NamedTuple):
    output: OutputArgs
    grid: _Grid
    inlets: Annotated[Sequence[_Inlet], "2"]
    layers: Annotated[Sequence[_Layer], "2"]
    x: args.Pointer
    mid_bias: args.Pointer
    x_pitch: int
    tile_rows: int
    plane_lines: int
    box_rows: int
    boxes: int
    passes: Annotated[Sequence[int], "2"]
    residual_line: int
    y_rows: args.Divisor
    tiles: args.Divisor


def _suited(is_unit: bool, problem: Problem, gpu: DeviceFacts) -> Layers | None:
    is_possible = gpu.capability == (9, 0) and sum(t.op.convolves for t in problem) == 1 + is_unit
    return layers_of(problem) if is_possible else None


def _usual(is_unit: bool, problem: Problem, gpu: DeviceFacts) -> Iterator[Knobs]:
    if not (layers := _suited(is_unit, problem, gpu)):
        return
    conv, is_alone = layers.convs[0], not (is_unit or layers.first.inlet)
    is_small = layers.out.pixels < _FEWEST_ALONE * gpu.multiprocessors
    if not is_alone or not (is_small or max(conv.in_channels, conv.out_channels) > _MOST_ALONE):
        yield from likely_fastest(layers.sizes, gpu)[: 1 if is_alone else 2]


def _build(is_unit: bool, problem: Problem, gpu: DeviceFacts, knobs: Knobs) -> Built | None:
    layers = _suited(is_unit, problem, gpu)
    if not layers or not (tile := tiling(layers.sizes, knobs, gpu)):
        return None
    first, last, out = layers
    dtype, middle = out.task.dtype, first.conv.op.out_channels * is_unit
    macros = out.macros(out.shape.channels)
    macros |= pipeline.wgmma_macros(out.shape.channels, dtype, other=middle)
    macros |= {"IN_CHANNELS": first.conv.op.in_channels, "MID_CHANNELS": middle}
    macros |= {"WARPGROUPS": knobs.warpgroups, "PASS": 64 * knobs.bands, "BUFFERS": knobs.buffers}
    macros |= {"STAGES": knobs.stages, "LINE_BYTES": knobs.block_k * dtype.itemsize}
    macros |= {"HAS_COLUMNS": layers.pitch > 1, "IS_BATCH": out.shape.batch > 1}
    macros["PAD_MODE"] = first.pad.mode.upper() if first.pad else "ZEROS"
    macros["X_IS_TRANSFORMED"] = first.pointwise is not None
    macros["MID_HAS_BIAS"] = is_unit and first.conv.epilogue.bias
    macros |= {"Y_TABLES": out.expression.tables, "CONSTANT_BYTES": layers.constant_bytes}
    macros["IS_PACKED_MODEL"] = out.alignment > 0
    between = str(args.activation(first.conv.epilogue, for_halves=True)) if is_unit else None
    for name, layer, activation in (("X", first, None), ("MID", last, between)):
        macros[f"{name}_IS_RAGGED"] = layer.packed is not None
        macros[f"{name}_TABLES"] = layer.tables
        macros[f"{name}_FUNCTION"] = layer.function(activation)
    kernel = args.kernel(_SOURCE, "narrow_gemm", _Args, macros, is_specific=True)
    return [Pass(kernel, partial(_bind, layers, tile, gpu))], 0


def _bind(
    layers: Layers, tile: Tiling, gpu: DeviceFacts, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    (first, last, out), knobs = layers, tile.knobs
    head, both = (*first.inlet, first.conv)[0], (first, last)
    x, pitch = head.shape, args.pitch(head, "x")
    fields = _Args(
        output=out.fields(tensors),
        grid=_Grid(x.columns, layers.padding, args.ceil_div(1 << 32, layers.pitch)),
        inlets=[_inlet(layers, each, tile.rows[n], tensors) for n, each in enumerate(both)],
        layers=[_layer(layers, each) for each in both],
        x=args.pointer(tensors[0], "x"),
        mid_bias=args.pointer(tensors[first.place], "bias"),
        x_pitch=pitch,
        tile_rows=tile.rows[2],
        plane_lines=tile.plane_lines,
        box_rows=tile.box_rows,
        boxes=tile.boxes,
        passes=tile.passes,
        residual_line=_residual_line(layers),
        y_rows=args.divisor(out.shape.rows),
        tiles=args.divisor(tile.tiles // x.batch),
    )
    row = x.columns * pitch
    rows = tensor_maps.Tiled(
        sizes=x[::-1],
        strides=(pitch, row, x.rows * row),
        box=(knobs.block_k, layers.pitch, tile.box_rows, 1),
    )
    maps = [(rows, tensors[0]["x"])]
    for each in both:
        line, channels = each.conv.op.fan_in, each.conv.op.out_channels
        boxes = pipeline.weight_boxes(line, channels, channels, knobs.block_k)
        maps.append((boxes, tensors[each.place]["weight"]))
    blocks = min(tile.tiles, gpu.multiprocessors)
    threads = (knobs.warpgroups + (knobs.stages > 0)) * 128
    return args.launcher(function, blocks, threads, fields, None, tile.shared_bytes, maps)


def _residual_line(layers: Layers) -> int:
    before = sum(conv.rows.before for conv in layers.convs)
    return before * layers.pitch + layers.padding if layers.may_add_x else -1


def _inlet(layers: Layers, layer: Layer, rows: int, tensors: TensorArgs) -> _Inlet:
    own = tensors[layer.place - len(layer.inlet) : layer.place + 1]
    roles = layer.pointwise.inputs[1:] if layer.pointwise else ()
    tables = [args.pointer(own[0], role) for role in roles]
    padding = layer.pad.rows if layer.pad else Padding()
    return _Inlet(
        tables=tables + [0] * (MOST_TABLES - len(tables)),
        packing=args.packing(own[len(layer.inlet) - 1], layer.packed, layers.out.rule_stages),
        length=(*layer.inlet, layer.conv)[0].shape.rows,
        before=padding.before,
        after=padding.after,
        rows=rows,
    )


def _layer(layers: Layers, layer: Layer) -> _Layer:
    rows, columns = layer.conv.op.windows()
    return _Layer(
        taps=rows.size * columns.size,
        kernel_columns=columns.size,
        first_line=layers.padding - columns.before,
        column_step=columns.dilation,
        row_step=rows.dilation * layers.pitch - (columns.extent - 1),
        rows_before=rows.before,
    )


def _family(name: str, is_unit: bool, priority: Priority) -> Family:
    knobs = Tunable(Knobs, TABLE, partial(_usual, is_unit))
    return Family(name, partial(_build, is_unit), knobs, priority)


SINGLE = _family("narrow_gemm", False, Priority.LOW)
UNIT = _family("residual_unit", True, Priority.LOW)
