"""`dnnwrap.Graph`, with which users build a graph by hand, of the same nodes as a layer's."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partialmethod
from typing import Any

import numpy as np

from dnnwrap.base import arrays, checks, dtypes, promotion
from dnnwrap.base.arrays import HOST, Dims
from dnnwrap.base.errors import InputError
from dnnwrap.ir import broadcasting
from dnnwrap.ir import graph as ir
from dnnwrap.ir.function import ADD, MUL, Function, Scalar
from dnnwrap.ir.graph import Value
from dnnwrap.ir.op import Op
from dnnwrap.ir.types import TensorType
from dnnwrap.nn import geometry
from dnnwrap.nn.elementwise import Elementwise
from dnnwrap.nn.geometry import Ints, Padding
from dnnwrap.nn.graphs.plan import GraphPlan
from dnnwrap.nn.graphs.tensor import Tensor
from dnnwrap.ops import elementwise as ops
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.pointwise import Activation
from dnnwrap.ops.reductions import Statistics
from dnnwrap.passes import fusion
from dnnwrap.runtime import Runtime

Strides = Sequence[int] | None
_MOST_NODES = 4096


class Graph:
    """Ops on tensors of fixed shapes, for `Runtime.build`. See docs/graphs.md."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._graph = ir.Graph()
        self._producers: dict[Value, Op] = {}
        self._lines: list[str] = []
        self._device = HOST  # of the first example that was on a GPU

    def __repr__(self) -> str:
        return "".join(["Graph(", *(f"\n  {line}" for line in self._lines), "\n)"])

    def tensor(
        self,
        shape: Sequence[int],
        dtype: object = "float32",
        *,
        strides: Strides = None,
        name: str | None = None,
    ) -> Tensor:
        """An input. It is contiguous unless strides, in elements, say otherwise."""
        with checks.blamed("tensor"):
            if not isinstance(shape, list | tuple) or len(shape) >= len(broadcasting.AXES):
                raise InputError(
                    f"shape must be up to {len(broadcasting.AXES) - 1} integers, not {shape!r}."
                )
            dims = tuple(checks.integer("each size", size) for size in shape)
            steps = arrays.dense_strides(dims) if strides is None else _strides(strides, dims)
            [name] = self._names("input", name, 1)
            x = self._graph.input(
                TensorType.static(broadcasting.shape_of(dims), promotion.parse(dtype))
            )
            tensor = self._tensors[name] = Tensor(name, dims, steps, x.type.dtype, self, x)
        self._lines.append(repr(tensor))
        return tensor

    def tensor_like(self, array: Any, name: str | None = None) -> Tensor:
        """An input with the shape, the strides and the dtype of an array, which is not kept."""
        view = arrays.view(array)
        dims, strides, dtype, _ = view.meta
        tensor = self.tensor(tuple(dims), dtype, strides=strides, name=name)
        self._device = view.device if self._device == HOST else self._device
        return tensor

    def conv_fprop(
        self,
        x: Tensor,
        w: Tensor,
        padding: Padding = 0,
        stride: Ints = 1,
        dilation: Ints = 1,
        *,
        groups: int = 1,
        name: str | None = None,
        strides: Strides = None,
    ) -> Tensor:
        """Convolution of (N, C, H, W) by (K, C / groups, R, S), or the same along one axis."""
        with checks.blamed("conv_fprop"):
            self._check_own(x, w)
            if len(x.shape) < 3 or len(w.shape) != len(x.shape):
                raise InputError(f"{x!r} and {w!r} must both have 4 axes, or both 3.")
            if x.dtype not in (*dtypes.COMPUTED, dtypes.INT8) or w.dtype != x.dtype:
                raise InputError(
                    f"{x!r} and {w!r} must have one dtype: float32, float16, bfloat16 or int8."
                )
            rank, (outputs, depth, *kernel) = len(x.shape) - 2, w.shape
            conv = geometry.parse_conv(
                rank, x.shape[1], outputs, kernel, stride, padding, dilation, groups
            )
            if conv.weight_shape.channels != depth:
                raise InputError(
                    f"{x.name} has {x.shape[1]} channels, but {w.name} takes {depth * conv.groups} "
                    f"with groups={groups}."
                )
            if x.dtype == dtypes.INT8:
                geometry.check_is_exact(conv, None)
            y = conv.infer(x.value.type).shape
            dims = (y.batch, y.channels, y.rows, y.columns)[: len(x.shape)]
            if min(dims) < 1:
                raise InputError(f"{x!r} is smaller than the kernel of {w!r}. Pad it.")
            told = {"padding": padding, "stride": stride, "dilation": dilation, "groups": groups}
            call = _call("conv_fprop", (x, w), told)
            return self._add(conv, call, (x.value, w.value), dims, name, strides)[0]

    def genstats(self, x: Tensor, *, name: Sequence[str] | None = None) -> tuple[Tensor, Tensor]:
        """Each channel's sum and sum of squares over all other axes, in float32."""
        with checks.blamed("genstats"):
            self._check_own(x)
            if len(x.shape) < 2 or x.dtype not in dtypes.COMPUTED:
                raise InputError(
                    f"{x!r} must have a channel axis, and hold float32, float16 or bfloat16."
                )
            dims, call = _per_channel(x), _call("genstats", (x,))
            total, squares = self._add(Statistics(), call, (x.value,), dims, name, None)
            return total, squares

    def bias(
        self, x: Tensor, b: Tensor, *, name: str | None = None, strides: Strides = None
    ) -> Tensor:
        """Add a value to each channel. `b` is (C,), or (1, C, 1, 1) with as many axes as `x`."""
        with checks.blamed("bias"):
            self._check_own(x, b)
            if len(x.shape) < 2 or b.shape not in (_per_channel(x), x.shape[1:2]):
                raise InputError(f"{b!r} must have one value for each channel of {x!r}.")
            call, dtype = _call("bias", (x, b)), promotion.result_type([(x.dtype, 1), (b.dtype, 1)])
            op = ops.Elementwise(ADD, dtype, (x.shape, b.shape), by_channel=len(b.shape) == 1)
            fused, operands = fusion.as_epilogue(op, [x.value, b.value], self._producers)
            return self._add(fused, call, operands, x.shape, name, strides)[0]

    def add(
        self, a: Tensor, b: Tensor | float, *, name: str | None = None, strides: Strides = None
    ) -> Tensor:
        """a + b, broadcast and promoted as in PyTorch."""
        with checks.blamed("add"):
            return self._arithmetic(ADD, a, b, name, strides)

    def mul(
        self, a: Tensor, b: Tensor | float, *, name: str | None = None, strides: Strides = None
    ) -> Tensor:
        """a * b, broadcast and promoted as in PyTorch."""
        with checks.blamed("mul"):
            return self._arithmetic(MUL, a, b, name, strides)

    def elementwise(
        self,
        function: Elementwise,
        /,
        *inputs: Tensor,
        dtype: object = None,
        name: str | Sequence[str] | None = None,
        strides: Strides = None,
        **scalars: Any,
    ) -> Any:
        """The result of a function from `dnnwrap.elementwise`, or a tuple of them."""
        if not isinstance(function, Elementwise):
            raise InputError(f"expected a function from dnnwrap.elementwise, not {function!r:.80}.")
        return self.apply(function.function, inputs, scalars, dtype, name, strides)

    def apply(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        scalars: Mapping[str, object],
        dtype: object,
        name: object = None,
        strides: Strides = None,
    ) -> Any:
        """Not public."""
        with checks.blamed(function.name):
            call, function = _call(function.name, inputs, scalars), function.given(scalars)
            results = self._map(function, call, inputs, dtype, name, strides)
        return results[0] if len(results) == 1 else tuple(results)

    def planned(self, runtime: Runtime, outputs: Any) -> GraphPlan:
        """Not public."""
        listed = [outputs] if isinstance(outputs, Tensor) else outputs
        with checks.blamed("build"):
            if not isinstance(listed, list | tuple) or not listed:
                raise InputError(
                    f"outputs must be a list of the graph's tensors, not {outputs!r:.80}."
                )
            self._check_own(*listed)
        return GraphPlan(runtime, self._device, [*self._tensors.values()], self._graph, listed)

    def is_computed(self, tensor: Tensor) -> bool:
        """Not public."""
        return tensor.value in self._producers

    def _check_own(self, *tensors: object) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise InputError(
                    f"expected a graph's tensor, not {type(tensor).__name__}. Make one with "
                    "tensor_like, and give the array to execute."
                )
            if tensor.graph is not self:
                raise InputError(f"{tensor.name} is a tensor of another graph.")

    def _activate(
        self, activation: str, /, x: Tensor, *, name: str | None = None, strides: Strides = None
    ) -> Tensor:
        with checks.blamed(activation):
            self._check_own(x)
            if x.dtype not in dtypes.COMPUTED and (activation, x.dtype) != ("relu", dtypes.INT32):
                raise InputError(
                    f"{x!r} must hold float32, float16 or bfloat16. For another dtype, write an "
                    "elementwise function."
                )
            op, call = Activation(activation), _call(activation, (x,))
            return self._add(op, call, (x.value,), x.shape, name, strides)[0]

    def _arithmetic(
        self, function: Function, a: Tensor, b: Any, name: object, strides: Strides
    ) -> Tensor:
        self._check_own(a)
        call, inputs, dtype = _call(function.name, (a, b)), [a, b], None
        if isinstance(b, numbers.Real | np.bool_):
            function = replace(function, inputs=1, scalars=(Scalar.of("y", b),))
            inputs, dtype = [a], promotion.with_number(a.dtype, b)
        return self._map(function, call, inputs, dtype, name, strides)[0]

    def _map(
        self,
        function: Function,
        call: str,
        inputs: Sequence[Tensor],
        wanted: object,
        name: object,
        strides: Strides,
    ) -> list[Tensor]:
        self._check_own(*inputs)
        function = function.taking(len(inputs))
        dtype = promotion.result_type(((each.dtype, len(each.shape)) for each in inputs), wanted)
        op = ops.Elementwise(function, dtype, tuple([each.shape for each in inputs]))
        dims, values = op.result_dims, [each.value for each in inputs]
        fused, operands = fusion.as_epilogue(op, values, self._producers)
        if strides is None and (fused is op or len(inputs) == 1):  # a fused sum is channels-last
            metas = [(each.shape, each.strides, each.dtype, True) for each in inputs]
            strides = broadcasting.result_strides(dims, metas)
        return self._add(fused, call, operands, dims, name, strides)

    def _add(
        self,
        op: Op,
        call: str,
        operands: Sequence[Value],
        dims: Dims,
        name: object,
        strides: Strides,
    ) -> list[Tensor]:
        if len(self._graph.nodes) >= _MOST_NODES:
            raise InputError(f"the graph has {_MOST_NODES} ops, the limit.")
        steps = broadcasting.channels_last(dims) if strides is None else _strides(strides, dims)
        order = sorted(range(len(dims)), key=lambda axis: -steps[axis])
        dense = zip(dims, steps, arrays.dense_strides(dims, order), strict=True)
        if any(size > 1 and given != wanted for size, given, wanted in dense):
            raise InputError(f"a result of shape {dims} must be dense, but has strides {steps}.")
        names = self._names(call.partition("(")[0], name, len(op.outputs))
        self._graph.add(names[0], op, *operands)
        results = zip(names, self._graph.nodes[-1].results.values(), strict=True)
        made = [Tensor(each, dims, steps, y.type.dtype, self, y) for each, y in results]
        self._producers |= {each.value: op for each in made}
        self._tensors |= {each.name: each for each in made}
        self._lines.append(f"{', '.join(names)} = {call}{repr(made[0]).removeprefix(names[0])}")
        return made

    def _names(self, stem: str, given: object, count: int) -> list[str]:
        if given is None:
            free = (f"{stem}_{len(self._tensors) + number}" for number in range(2**31))
            names = (each for each in free if each not in self._tensors)
            return [next(names) for _ in range(count)]
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if len(listed) != count:
            raise InputError(f"name must be {count} names, one for each result, not {given!r}.")
        for name in listed:
            if not checks.text("name", name).isprintable():
                raise InputError(f"the name {name!r} must be printable.")
            if name in self._tensors or listed.count(name) > 1:
                raise InputError(f"two tensors are named {name!r}. Give each its own name.")
        return [*map(str, listed)]


for _name in ACTIVATIONS:  # graph.relu(x), and so on
    setattr(Graph, _name, partialmethod(Graph._activate, _name))


def _per_channel(x: Tensor) -> Dims:
    return (1, *x.shape[1:2], *[1] * (len(x.shape) - 2))


def _strides(strides: object, dims: Dims) -> Dims:
    is_listed = isinstance(strides, list | tuple) and len(strides) == len(dims)
    if not is_listed or not all(isinstance(each, int | np.integer) for each in strides):  # type: ignore[attr-defined]
        raise InputError(f"strides must be {len(dims)} integers, not {strides!r}.")
    return tuple(map(int, strides))  # type: ignore[call-overload]


def _call(op: str, inputs: Sequence[object], options: Mapping[str, object] | None = None) -> str:
    arguments = [each.name if isinstance(each, Tensor) else f"{each!r:.40}" for each in inputs]
    arguments += [f"{name}={value!r}" for name, value in (options or {}).items()]
    return f"{op}({', '.join(arguments)})"
