"""A line of the user's C++, as a function of arrays."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from operator import attrgetter
from typing import Any, NamedTuple

from dnnwrap import runtime as runtimes
from dnnwrap.backends.user_code import declaration
from dnnwrap.base import arrays, checks, promotion
from dnnwrap.base.arrays import HOST, ArrayView, Dims
from dnnwrap.base.caches import Memo
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls import placing
from dnnwrap.execution.calls.dispatch_cache import DispatchCache
from dnnwrap.execution.executor import Executor
from dnnwrap.ir.function import Function, words_of
from dnnwrap.lowering import maps
from dnnwrap.lowering.protocols import Launch
from dnnwrap.nn.tensor import Tensor
from dnnwrap.runtime import Runtime

_META = attrgetter("meta")
_CALLS_REMEMBERED = 1024


class _Result(NamedTuple):
    dims: Dims
    strides: Dims  # where it is allocated
    dtype: DType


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
        self._results: Memo[object, _Result] = Memo(_CALLS_REMEMBERED)
        self._launches: Memo[object, Launch] = Memo(_CALLS_REMEMBERED)
        self._repeats = DispatchCache()
        self._longer: dict[int, Elementwise] = {}  # by the number of inputs

    def __repr__(self) -> str:
        return f"<elementwise {self.function}>"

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
        results = (tag and self._repeats.run(tag, inputs, words)) or self._run_with_checks(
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

    def _checked(self, key: tuple[Any, ...]) -> _Result:
        *metas, wanted = key
        with checks.blamed(self.function.name):
            dtype = promotion.result_type(((meta[2], len(meta[0])) for meta in metas), wanted)
            dims = maps.broadcast([meta[0] for meta in metas])
        return _Result(dims, maps.result_strides(dims, metas), dtype)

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
        name, count, views = self.function.name, self.function.outputs, self._views(inputs)
        like = placing.leading(views)
        chosen = runtimes.choose(self._runtime if runtime is None else runtime)
        executor = chosen.executor_for(like.device)
        key = (*map(_META, views), None if dtype is None else self._parsed(dtype))
        result = self._results.get(key) or self._results.remember(key, self._checked(key))
        for index, view in enumerate(views):
            placing.check_readable(name, f"the input at index {index}", view, executor)
        if out is None:
            targets = [placing.new_result(name, like, *result) for _ in range(count)]
        else:
            given = list(out) if isinstance(out, list | tuple) else [out]
            targets = self._targets(executor, result, views, given)

        built: list[Launch] = []

        def launch_for(moved: list[ArrayView]) -> Launch:
            built.append(self._launch(executor, moved))
            return lambda addresses, stream: built[0]([*addresses, *words], stream)

        tensors = views + targets
        stream = (
            like.adapter.stream(like.device) if like.device != HOST else executor.backend.stream
        )
        if 0 not in result.dims:
            executor.launch_anywhere(launch_for, tensors, len(views), stream)
            if tag:
                self._repeats.remember(tag, inputs, tensors, executor, built[0])
        if out is None:
            return arrays.concluded(views, [(each.adapter, each.array) for each in targets])
        arrays.concluded(views, [])
        for target in targets:
            target.adapter.mark_written(target.array)
        return given

    def _launch(self, executor: Executor, tensors: list[ArrayView]) -> Launch:
        metas = tuple(map(_META, tensors))
        key, known = (executor, metas), self._launches
        return known.get(key) or known.remember(
            key, maps.launch_of(executor.backend, maps.task_of(self.function, metas))
        )

    def _targets(
        self, executor: Executor, result: _Result, inputs: list[ArrayView], given: list[Any]
    ) -> list[ArrayView]:
        name, count = self.function.name, self.function.outputs
        if len(given) != count:
            raise InputError(f"{name}: out must hold {count} arrays, not {len(given)}.")
        targets = [*map(arrays.view, given)]
        for array, target in zip(given, targets, strict=True):
            if target.device != placing.leading(inputs).device:
                raise InputError(f"{name}: out must be on the same device as the inputs.")
            placing.check_readable(name, "out", target, executor)
            placing.check_matches(name, "out", target, result.dims, result.dtype)
            placing.check_writable(name, "out", array, target)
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
    return is_alike and maps.stretched(source.meta, dims) == maps.stretched(target.meta, dims)
