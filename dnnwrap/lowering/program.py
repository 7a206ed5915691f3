"""A program is a graph that has been through the passes, with how its callers' arrays map to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dnnwrap.base.arrays import ArrayMeta, Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir import broadcasting
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec, TensorType
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.packing import Packer
from dnnwrap.passes import extents
from dnnwrap.passes.fusion import fuse
from dnnwrap.passes.packing import with_halos, with_packing
from dnnwrap.passes.pointwise import with_side_outputs
from dnnwrap.passes.rewrites import simplified
from dnnwrap.passes.views import with_views

# A layer on so few vectors takes the time of reading its weights, so a plan always has them all.
MOST_POOLED_ITEMS = 128

Result = tuple[Dims, Dims, DType]  # the shape, the strides and the dtype of an array to be filled


def size_class(size: int) -> int:
    """The power of four at or above a size."""
    return 4 ** (((size - 1).bit_length() + 1) // 2)


class Signature(NamedTuple):
    """All that a plan depends on. For a packed program, that is its bucket's shape."""

    program: object  # its token
    tensors: tuple[TensorSpec, ...]  # the caller's: the inputs, and then the outputs
    output_aliases_input: bool = False
    kept_rows: range | None = None  # of the output, where a window's edges are dropped
    metas: tuple[ArrayMeta, ...] = ()  # of the same tensors, in a program of static types


@dataclass(frozen=True, eq=False)
class Call:
    """One checked use of a program that runs on the caller's own tensors."""

    signature: Signature
    operands: tuple[tuple[Shape, Dims], ...]  # the shape and the strides of each of its tensors
    results: Sequence[Result] = ()


def _through_the_passes(graph: Graph, io: Sequence[IOSpec], packed: bool) -> Graph:
    results = zip(reversed(graph.outputs), reversed(io), strict=False)
    planar = [y for y, spec in results if spec.memory_format == "NCHW"]
    graph = fuse(simplified(with_packing(graph, planar) if packed else graph))
    graph = with_side_outputs(with_views(graph, packed))
    return with_halos(graph) if packed else graph


class Program:
    def __init__(
        self,
        name: str,
        graph: Graph,
        io: Sequence[IOSpec],
        *,
        packed: bool = False,
        is_model: bool = False,
        scalar_words: int = 0,
        most_items: int = MOST_POOLED_ITEMS,
    ) -> None:
        """`io` has the graph's inputs and then its outputs. A call casts floats to their types.

        A call's addresses are those of `io`, and then `scalar_words` words that its ops read.
        """
        graph.check_has_weights()
        self.name, self.io, self.scalar_words = name, tuple(io), scalar_words
        self.source = graph  # as it was built
        self.graph = _through_the_passes(graph, io, packed)
        self.packer = Packer(graph, self.graph) if packed else None
        # In a micro-batch, where some tensor has a vector for each.
        values = (*self.graph.readers(), *(node.y for node in self.graph.nodes))
        self.most_items = most_items * any(value.type.is_per_item for value in values)
        self.is_model = is_model or packed  # which an audit may be asked about
        self.is_static = graph.inputs[0].type.is_static
        self.dtype = graph.outputs[-1].type.dtype
        self.token = object()  # names it in a cache without keeping it alive
        self.shortest = extents.shortest_input(graph, 0), extents.shortest_input(graph, 1)
        self.longest = extents.longest_input(graph)

    @property
    def title(self) -> str:
        """In the store."""
        return "a graph" if self.is_static else f"{self.name} in {self.graph.inputs[0].type.dtype}"

    def packed_signature(self, bucket: int) -> Signature:
        assert self.packer is not None
        x = Shape(1, bucket * self.packer.stride, 1, 1)
        types = (value.type for value in (*self.graph.inputs, *self.graph.outputs))
        specs = (TensorSpec(self.shape_of(t, x), t.dtype, MemoryFormat.SEGMENTED) for t in types)
        return Signature(self.token, tuple(specs))

    def shape_of(self, type: TensorType, x: Shape) -> Shape:
        """Where the first input has this one."""
        if self.packer and type.is_per_item:
            x = x._replace(batch=self.items_in(x))
        return type.at(x)

    def items_in(self, x: Shape) -> int:
        """The most, in a packed input of this shape. Zero where no tensor depends on it."""
        return min(self.most_items, x.rows // self.packer.stride) if self.packer else 0

    def static_call(self, metas: Sequence[ArrayMeta], aliased: bool = False) -> Call:
        """For arrays of its static types: the inputs, and then the outputs."""
        specs, operands, plain = [], [], []
        for dims, strides, dtype, is_aligned in metas:
            shape, steps = broadcasting.shape_of(dims), broadcasting.strides_of(strides)
            specs.append(TensorSpec(shape, dtype, MemoryFormat.of(shape, steps, is_aligned)))
            operands.append((shape, steps))
            used = tuple([step * (size > 1) for size, step in zip(dims, strides, strict=True)])
            plain.append((tuple(dims), used, dtype, is_aligned))
        signature = Signature(self.token, tuple(specs), aliased, metas=tuple(plain))
        results = [meta[:3] for meta in metas[len(self.graph.inputs) :]]
        return Call(signature, tuple(operands), results)

    def size_class(self, signature: Signature) -> tuple[int, ...]:
        """The sizes that are tuned as one with this."""
        if self.is_static:
            return tuple([size_class(math.prod(each.shape)) for each in signature.tensors])
        x = signature.tensors[0].shape
        if self.packer:
            return size_class(x.rows // self.packer.stride), x.columns
        return size_class(math.prod(x[:3])), size_class(x.columns)

    def check_size(self, x: Shape, units: tuple[str, str]) -> None:
        if not (self.shortest[0] <= x.rows <= self.longest and self.shortest[1] <= x.columns):
            extents.check_size(self.source, x, units)  # which finds the layer to blame

    def check_like_result(self, name: str, meta: ArrayMeta, dims: Dims) -> None:
        if tuple(meta[0]) != dims:
            raise InputError(
                f"{self.name}: {name} has shape {tuple(meta[0])}, but the result has {dims}. "
                "They must be the same."
            )

    def check_out(self, out: ArrayMeta, dims: Dims) -> None:
        self.check_like_result("out", out, dims)
        if out[2] != self.dtype:
            raise InputError(f"{self.name}: out has dtype {out[2]}, but must have {self.dtype}.")
