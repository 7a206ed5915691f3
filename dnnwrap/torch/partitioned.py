"""An ATen graph whose regions we run, with the weights that each call brings."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks
from dnnwrap.base.errors import Error, LimitError
from dnnwrap.runtime import Runtime
from dnnwrap.torch.aten import rewriting
from dnnwrap.torch.aten.graph import AtenGraph
from dnnwrap.torch.aten.nodes import DTYPES, Tensor, extracted, value_of
from dnnwrap.torch.aten.regions import Partition, Region, convolutions
from dnnwrap.torch.weights import Backoff, Binding

_CHANGING = "its weights keep changing, and copying them takes longer than a call"
_CAPTURED = "a CUDA graph cannot check for changed weights. Pass frozen=True"


class Options(NamedTuple):
    runtime: Runtime | None = None
    frozen: bool = False

    def refusal(self, device: Any) -> str | None:
        """Why PyTorch runs whatever lies on a device."""
        if device.type == "cpu":  # where PyTorch is faster, so it takes a runtime to ask for ours
            return None if self.runtime else "its tensors are on the CPU, and no runtime was given"
        if device.type != "cuda":
            return f"its tensors are on {device}"
        try:
            runtimes.choose(self.runtime).executor_for(device.index)
        except Error as error:
            return f"dnnwrap cannot use {device}: {error}"
        return None


def checked_options(runtime: Any, frozen: object) -> Options:
    runtimes.choose(runtime)
    return Options(runtime, checks.boolean("frozen", frozen))


class _Call(NamedTuple):
    owner: "Partitioned"
    models: dict[int, Any]
    given: Sequence[Any]
    left: dict[int, str]


_call: ContextVar[_Call] = ContextVar("call")


class Partitioned:
    def __init__(
        self,
        name: str,
        graph: AtenGraph,
        partition: Partition,
        options: Options,
        also_watched: Sequence[Tensor] = (),
    ) -> None:
        """Its maker sets `forward`: the graph, with a call of `run_region` for each region."""
        self._name, self._graph, self.regions = name, graph, partition.regions
        constants = [node for each in self.regions for node in each.constants]
        # A constant that only our own models read, such as an embedding's rows, is not run.
        taken = {node for each in self.regions for node in each.nodes}
        folded = {node for node in constants if taken.issuperset(node.users)}
        self._is_repeatable = graph.is_repeatable(set(graph.graph.nodes) - folded)
        self._options, sources = options, graph.weights_of(constants)
        self._positions = [graph.inputs.index(n) for n in sources if n.op == "placeholder"]
        self._attributes = [*(value_of(n) for n in sources if n.op == "get_attr"), *also_watched]
        self._is_cuda = any(value_of(each.root).is_cuda for each in self.regions)
        self._has_float32 = any(
            each.builder.dtype == DTYPES[torch.float32] for each in self.regions
        )
        self._bindings: dict[object, Binding] = {}
        self._backoff = Backoff()
        self._fallbacks: dict[int, Callable[..., Any]] = {}
        self.forward: Callable[..., Any]

    def __call__(
        self, given: Sequence[Any], verify: Callable[[bool], None] = lambda _: None
    ) -> tuple[Any, dict[int, str]]:
        """The graph's result, and why PyTorch ran any of the regions.

        `verify` raises if the graph no longer holds, and is told whether a weight has changed.
        Where a run can be discarded, all checks come after it, while the GPU is busy.
        """
        weights = [*map(given.__getitem__, self._positions), *self._attributes]
        runtime = self._runtime()
        key = runtime, *map(torch.Tensor.data_ptr, weights)
        binding = self._bindings.get(key)
        is_captured = self._is_cuda and torch.cuda.is_current_stream_capturing()
        try:
            if binding and (self._options.frozen or not is_captured):
                has_changed, result = binding.start_check(weights), None
                try:
                    if self._is_repeatable and not is_captured:
                        result = self._run(binding.models, given, binding.left)
                finally:
                    verify(False)
                if not has_changed():
                    self._backoff.uses += 1
                    return result or self._run(binding.models, given, binding.left)
                self._forget(key)
            verify(not is_captured)
            if is_captured or not self._backoff.allows():
                raise LimitError(_CAPTURED if is_captured else _CHANGING)
            forget = functools.partial(_forget, weakref.ref(self), key)
            binding = Binding(weights, runtime, self._options.frozen, forget)
        except Error as error:
            verify(False)
            return self._run({}, given, dict.fromkeys(range(len(self.regions)), str(error)))
        binding.build(self._name, self.regions, given)
        self._bindings[key] = binding
        return self._run(binding.models, given, binding.left)

    def _run(self, models: dict[int, Any], given: Sequence[Any], left: dict[int, str]) -> Any:
        call = _Call(self, models, given, dict(left))
        token = _call.set(call)
        try:
            return self.forward(*given), call.left
        finally:
            _call.reset(token)

    def _forget(self, key: object) -> None:
        if self._bindings.pop(key, None):
            self._backoff.spend()

    def _runtime(self) -> Runtime:
        if self._options.runtime:
            return self._options.runtime
        # The older flag sets this one too, and raises when it is read after this one has been set.
        is_tf32 = self._has_float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
        return _with_tf32() if is_tf32 else runtimes.choose(None)

    def by_pytorch(self, index: int, x: Tensor, given: Sequence[Any]) -> list[Tensor]:
        """A region's results, laid out as ours would be."""
        region, graph = self.regions[index], self._graph
        if index not in self._fallbacks:
            inputs = [*graph.inputs, region.root]
            self._fallbacks[index] = extracted(graph.module, inputs, list(region.outputs))
        with torch.no_grad(), _autocast(region):
            results = self._fallbacks[index](*given, x)
        dtype = rewriting.dtype_of(region)
        return [
            rewriting.empty_result(y, y.shape, spec.memory_order, dtype).copy_(y)
            for y, (_, spec) in zip(results, region.outputs.values(), strict=True)
        ]


def run_region(x: Tensor, index: int) -> list[Tensor]:
    """What a region's node calls."""
    owner, models, given, left = _call.get()
    if model := models.get(index):
        try:
            y = model(x)
        except Error as error:  # PyTorch then takes the input, or refuses it in its own words
            left[index] = str(error)
        else:
            return list(y.values()) if type(y) is dict else [y]
    return owner.by_pytorch(index, x, given)


def _autocast(region: Region) -> Any:
    """As it was where the region was traced."""
    conv = convolutions(region.nodes)[0]
    result, operands = value_of(conv), map(value_of, conv.all_input_nodes)
    is_on = any(getattr(each, "dtype", result.dtype) != result.dtype for each in operands)
    return torch.autocast(result.device.type, result.dtype if is_on else None, is_on)


def _forget(owner: weakref.ref[Partitioned], key: object, _: object) -> None:
    if partitioned := owner():
        partitioned._forget(key)


@functools.cache
def _with_tf32() -> Runtime:
    return Runtime(allow_tf32=True)
