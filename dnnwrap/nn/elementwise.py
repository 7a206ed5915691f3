"""A line of the user's C++, as a function of arrays."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from operator import attrgetter
from typing import Any

from dnnwrap import runtime as runtimes
from dnnwrap.backends.user_code import declaration
from dnnwrap.base import arrays, checks, promotion
from dnnwrap.base.arrays import ArrayMeta, ArrayView
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.base.tracers import untraced
from dnnwrap.execution.calls.exact import ElementwiseCall
from dnnwrap.execution.dispatch_cache import DispatchCache
from dnnwrap.execution.executor import Executor
from dnnwrap.execution.invoke import check_matches, invoke, leading, out_view
from dnnwrap.ir import broadcasting
from dnnwrap.ir.function import Function, words_of
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.types import TensorType
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program, Result
from dnnwrap.nn.graphs.tensor import Tensor
from dnnwrap.ops import elementwise as ops
from dnnwrap.runtime import Runtime

_META = attrgetter("meta")
_CALLS_REMEMBERED = 1024


def elementwise(source: Any = None, /, num_outputs: int = 1, **scalars: Any) -> "Elementwise":
    """A C++ function template, as PyTorch's jiterator takes it. See docs/elementwise.md.

    The keywords are its scalars with their defaults, but for `runtime`.
    """
    if source is None:  # not an argument of that name, since a scalar may have it
        source = scalars.pop("source", None)
    runtime = (
        scalars.pop("runtime") if isinstance(scalars.get("runtime", 0), Runtime | None) else None
    )
    with checks.blamed("elementwise"):
        return Elementwise(declaration.parse(source, num_outputs, scalars), runtime)


class Elementwise:
    def __init__(self, function: Function, runtime: Runtime | None = None) -> None:
        self.function = function
        self._runtime = runtime
        self._words = function.words
        self._positions = {each.name: 2 * index for index, each in enumerate(function.scalars)}
        self._calls: Memo[object, ElementwiseCall] = Memo(_CALLS_REMEMBERED)
        self._dispatch_cache = DispatchCache()
        self._longer: dict[int, Elementwise] = {}  # by the number of inputs

    def __repr__(self) -> str:
        return f"<elementwise {self.function}>"

    @untraced
    def __call__(
        self,
        /,
        *inputs: Any,
        out: Any = None,
        dtype: object = None,
        runtime: Runtime | None = None,
        **scalars: Any,
    ) -> Any:
        """The result, or a tuple of them, as new arrays of the inputs' kind or else in `out`."""
        function = self.function
        if len(inputs) != function.inputs:
            return self._taking(len(inputs))(
                *inputs, out=out, dtype=dtype, runtime=runtime, **scalars
            )
        if type(inputs[0]) is Tensor:
            if out is not None or runtime is not None:
                raise InputError(f"{function}: in a graph, it takes no out and no runtime.")
            return inputs[0].graph.apply(function, inputs, scalars, dtype)
        words = self._words_with(scalars) if scalars else self._words
        # A runtime that has died has closed its executors, so another may take its id.
        tag = id(runtime) if out is None and dtype is None else None
        results = (tag and self._dispatch_cache.run(tag, inputs, words)) or self._run_with_checks(
            tag, inputs, out, dtype, runtime, words
        )
        return results[0] if function.outputs == 1 else tuple(results)

    def _taking(self, inputs: int) -> "Elementwise":
        if inputs not in self._longer:
            with checks.blamed(self.function.name):
                self._longer[inputs] = Elementwise(self.function.taking(inputs), self._runtime)
        return self._longer[inputs]

    def _words_with(self, scalars: Mapping[str, object]) -> list[int]:
        words = self._words.copy()
        try:
            for name, value in scalars.items():
                at = (
                    self._positions[name]
                    if name in self._positions
                    else self.function.position(name)
                )
                words[at], words[at + 1] = words_of(name, value)
        except InputError as error:
            raise InputError(f"{self.function}: {error}") from None
        return words

    def _parsed(self, dtype: object) -> object:
        with checks.blamed(self.function.name):
            return promotion.parse(dtype)

    def _call_for(self, metas: Sequence[ArrayMeta], wanted: object) -> ElementwiseCall:
        function, graph = self.function, Graph()
        with checks.blamed(function.name):
            dtype = promotion.result_type(((meta[2], len(meta[0])) for meta in metas), wanted)
            op = ops.Elementwise(function, dtype, tuple([tuple(meta[0]) for meta in metas]))
            dims = op.result_dims
        types = (TensorType.static(broadcasting.shape_of(meta[0]), meta[2]) for meta in metas)
        graph.add(function.name, op, *map(graph.input, types))
        graph.outputs = [*graph.nodes[0].results.values()]
        io = [IOSpec(role, "", ()) for role in (*op.inputs, *op.outputs)]
        program = Program(function.name, graph, io, scalar_words=len(self._words))
        result = (dims, broadcasting.result_strides(dims, metas), dtype)
        return ElementwiseCall(program, [result] * function.outputs)

    def _views(self, inputs: Sequence[Any]) -> list[ArrayView]:
        try:
            return [*map(arrays.view, inputs)]
        except InputError as error:
            is_mixed = any(type(each) is Tensor for each in inputs)
            cause = "its inputs must be all arrays, or all a graph's tensors."
            raise InputError(f"{self.function}: {cause if is_mixed else error}") from None

    def _run_with_checks(
        self,
        tag: object,
        inputs: Sequence[Any],
        out: Any,
        dtype: object,
        runtime: Runtime | None,
        words: list[int],
    ) -> list[Any]:
        views = self._views(inputs)
        like, metas = leading(views), tuple(map(_META, views))
        chosen = runtimes.choose(self._runtime if runtime is None else runtime)
        executor = chosen.executor_for(like.device)
        key = (executor, metas, None if dtype is None else self._parsed(dtype))
        call = self._calls.get(key) or self._calls.remember(key, self._call_for(*key[1:]))
        outs = [] if out is None else self._outs(executor, call.results[0], views, out)
        results = invoke(executor, call, views, outs, like, words=words)
        if tag:
            self._dispatch_cache.remember(tag, inputs, views, executor, call)
        return results

    def _outs(
        self, executor: Executor, result: Result, inputs: list[ArrayView], out: Any
    ) -> list[ArrayView]:
        name, count = self.function.name, self.function.outputs
        given = list(out) if isinstance(out, list | tuple) else [out]
        if len(given) != count:
            raise InputError(f"{name}: out must hold {count} arrays, not {len(given)}.")
        targets = [out_view(name, array, leading(inputs), executor) for array in given]
        for target in targets:
            check_matches(name, "out", target, result[0], result[2])
            for view in inputs:
                if not _is_same(view, target) and arrays.share_elements(view, target):
                    raise InputError(
                        f"{name}: out overlaps an input without being it. Pass another out."
                    )
        if any(arrays.share_elements(*pair) for pair in combinations(targets, 2)):
            raise InputError(f"{name}: two arrays of out overlap. Give each result its own.")
        return targets


def _is_same(source: ArrayView, target: ArrayView) -> bool:
    """Whether each element is read from where its result goes."""
    dims, _, dtype, _ = target.meta
    is_alike = (source.address, source.meta[2]) == (target.address, dtype)
    return is_alike and broadcasting.stretched(source.meta, dims) == broadcasting.stretched(
        target.meta, dims
    )
