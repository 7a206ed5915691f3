"""Transposed convolution, as an ordinary one of stride 1 with its weights flipped."""

from dataclasses import dataclass, replace

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Constant, Graph, Value
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import Window
from dnnwrap.nn import geometry
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.elementwise import AsStrided
from dnnwrap.ops.padding import Pad, Padding
from dnnwrap.ops.views import DepthToTime


@dataclass(frozen=True)
class Transposed:
    rank: int
    conv: Conv  # with the layer's arguments, so that its padding is cropped from the result
    output_padding: tuple[int, ...]  # along the rows and the columns

    @classmethod
    def parse(cls, rank: int, sizes: tuple[object, ...], output_padding: object) -> "Transposed":
        """`sizes` are the arguments of `geometry.parse_conv`."""
        if isinstance(padding := sizes[4], str):
            raise InputError(f"padding must be numbers here, not {padding!r}.")
        conv = geometry.parse_conv(rank, *sizes)
        extra = geometry.for_each_axis("output_padding", output_padding, rank, least=0)
        for size, window in zip(extra, conv.windows(), strict=False):
            if size >= max(window.stride, window.dilation):
                raise InputError(
                    f"output_padding ({checks.shown(output_padding)}) must be smaller than the "
                    f"stride ({window.stride}) or the dilation ({window.dilation})."
                )
        return cls(rank, conv, (*extra, 0)[:2])

    @property
    def weight_shape(self) -> Shape:
        """The input's channels come first."""
        conv = self.conv
        outputs = conv.out_channels // conv.groups
        return Shape(conv.in_channels, conv.rows.size, conv.columns.size, outputs)

    @property
    def fan_in(self) -> int:
        return max(1, self.conv.fan_in // (self.conv.rows.stride * self.conv.columns.stride))

    def add_to(
        self, graph: Graph, layer: str, x: Value, weight: Value | None, bias: Value | None
    ) -> Value:
        conv, rows = self.conv, self.conv.rows
        # Phases with fewer taps than others would need taps of zero, through which NaN spreads.
        is_polyphase = (
            self.rank == conv.groups == rows.dilation == 1 and not rows.size % rows.stride
        )
        if is_polyphase and rows.stride > 1:
            return self._by_phases(graph, layer, x, weight, bias)
        pads = [
            Padding(w.extent - 1 - w.before, w.extent - 1 - w.after + extra, w.stride)
            for w, extra in zip(conv.windows(), self.output_padding, strict=True)
        ]
        along, across = (Window(each.size, 1, each.dilation) for each in conv.windows())
        plain = replace(conv, rows=along, columns=across)
        flipped = _repacked(graph, layer, weight, self._flipping(plain, phases=1))
        x = graph.add(layer, Pad(pads[0], pads[1]), x)
        return geometry.add_conv(graph, layer, plain, (x, flipped, bias, None), None)

    def _by_phases(
        self, graph: Graph, layer: str, x: Value, weight: Value | None, bias: Value | None
    ) -> Value:
        """Each input row gives the channels of `stride` output rows, which already lie in order."""
        conv, rows, channels = self.conv, self.conv.rows, self.conv.out_channels
        stride, taps = rows.stride, rows.size // rows.stride
        crops = rows.before, rows.after - self.output_padding[0]
        skipped = [min(crop // stride, taps - 1) for crop in crops]  # rows that need no computing
        window = Window(taps, 1, 1, *(taps - 1 - each for each in skipped))
        wide = replace(conv, out_channels=stride * channels, rows=window)
        repeat = AsStrided(Shape(1, 1, 1, stride * channels), (stride, channels), (0, 1))
        flipped = _repacked(graph, layer, weight, self._flipping(wide, stride))
        operands = (x, flipped, _repacked(graph, layer, bias, repeat), None)
        y = geometry.add_conv(graph, layer, wide, operands, None)
        left = (crop - each * stride for crop, each in zip(crops, skipped, strict=True))
        return graph.add(layer, DepthToTime(stride, *left), y)

    def _flipping(self, conv: Conv, phases: int) -> AsStrided:
        """From the layer's weight to that of `conv`, whose output channels start with the phase."""
        _, _, columns, outputs = self.weight_shape
        _, taps, _, depth = conv.weight_shape
        row, channel = columns * outputs, phases * taps * columns * outputs
        dims = (phases, conv.groups, outputs, taps, columns, depth)
        strides = (row, depth * channel, 1, -phases * row, -outputs, channel)
        last = (taps - 1) * phases * row + (columns - 1) * outputs
        return AsStrided(conv.weight_shape, dims, strides, last)


def _repacked(graph: Graph, layer: str, value: Value | None, op: AsStrided) -> Value | None:
    if isinstance(value, Constant):
        return Constant(op.reference(value.data))
    return value and graph.add(layer, op, value)
