"""A chain of layers that runs as one plan."""

from collections.abc import Iterator
from itertools import pairwise

from dnnwrap import checks
from dnnwrap import runtime as runtimes
from dnnwrap.errors import InputError
from dnnwrap.graph.graph import Graph, Value
from dnnwrap.nn.block import Block
from dnnwrap.nn.conv import ConvBlock
from dnnwrap.nn.linear import Linear
from dnnwrap.planning.program import Port
from dnnwrap.runtime import Runtime


class Sequential(Block):
    """The layers in order. Its keys are "0.weight" and so on; a residual joins the last layer."""

    def __init__(self, *layers: Block, runtime: Runtime | None = None) -> None:
        with checks.blamed("Sequential"):
            if not layers:
                raise InputError("give at least one layer.")
            for layer in layers:
                if not isinstance(layer, ConvBlock | Sequential):
                    raise InputError(
                        f"expected Conv2d, Conv1d, Linear or Sequential, not {type(layer)}."
                    )
            super().__init__(layers[0].dtype, _common_runtime(layers, runtime))
            self._layers = layers
            self._adopt({str(index): layer for index, layer in enumerate(layers)})
            self._leaves = [each for each in self._descendants() if isinstance(each, ConvBlock)]
            convs = [leaf for leaf in self._leaves if not isinstance(leaf, Linear)]
            self._rank = len(convs[0].ports(0)[0].axes) if convs else None
            for before, after in pairwise(self._leaves):
                _check_link(before, after, self._rank or 1)

    def ports(self, rank: int) -> tuple[Port, Port]:
        rank = self._rank or rank
        return self._leaves[0].ports(rank)[0], self._leaves[-1].ports(rank)[1]

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        for index, layer in enumerate(self._layers):
            x = layer.add_to(
                graph, f"{name}[{index}]", x, residual if index == len(self) - 1 else None
            )
        return x

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Block]:
        return iter(self._layers)

    def __getitem__(self, index: int) -> Block:
        return self._layers[index]

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._layers))})"


def _common_runtime(layers: tuple[Block, ...], runtime: Runtime | None) -> Runtime:
    chosen = {layer.runtime for layer in layers} - {runtimes.choose(None)}
    if runtime is None and len(chosen) > 1:
        raise InputError("the layers have different runtimes. Say which to use, with runtime=.")
    return runtimes.choose(runtime or next(iter(chosen), None))


def _check_link(before: ConvBlock, after: ConvBlock, rank: int) -> None:
    result, source = before.ports(rank)[1], after.ports(rank)[0]
    if before.dtype != after.dtype:
        fault = f"computes in {before.dtype}, but the next in {after.dtype}. Give them one dtype"
    elif result.axes != source.axes:
        fault = (
            f"gives ({', '.join(result.axis_names)}), but the next takes "
            f"({', '.join(source.axis_names)}). Set layout or out_layout so that they agree"
        )
    elif before.op.out_channels != after.op.in_channels:
        fault = (
            f"gives {before.op.out_channels} channels, but the next takes {after.op.in_channels}"
        )
    else:
        return
    raise InputError(f"{before!r} {fault}.")
