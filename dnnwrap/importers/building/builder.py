"""Steps, as they are added, and a model of those that its outputs need."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any

from dnnwrap.base.dtypes import DType
from dnnwrap.importers.building.tensors import Constant, Size, Step, Tensor, Unsupported, fixed
from dnnwrap.importers.yaml import limits
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.interface import Interface
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.branches import Join
from dnnwrap.nn.layers.frames import Flatten
from dnnwrap.nn.model import Model, Origin
from dnnwrap.nn.topology import JoinNode, Keep, Part, Recall
from dnnwrap.runtime import Runtime

# The axes that an input with time may have, by their number.
WITH_TIME = {2: ["NH"], 3: ["NCH", "NHC", "NHW", "NWH"], 4: ["NCHW", "NCWH"]}
_IN_TIME = {"N": "batch", "H": "time", "W": "freq", "C": "channels"}
_IN_IMAGES = _IN_TIME | {"H": "height", "W": "width"}


class Builder:
    def __init__(self, axes: str, shape: Sequence[Size], dtype: DType, has_time: bool) -> None:
        """`axes` has one of "NHWC" for each of the input's."""
        self.dtype, self._names = dtype, _IN_TIME if has_time else _IN_IMAGES
        self._sizes: dict[str, Size] = dict.fromkeys("NHWC", 1) | dict(
            zip(axes, shape, strict=True)
        )
        channels = fixed(self._sizes["C"], "number of channels") if "C" in axes else None
        columns = None
        if has_time and "W" in axes:
            columns = fixed(self._sizes["W"], "number of frequencies")
            if (channels or 1) > 1:
                raise Unsupported("its input has time, frequencies and several channels")
        self.source = IOSpec("input", axes, self._named(axes), channels, columns)
        self.input = self.tensor(
            Step("input", (), self.source.type_in(dtype), "W" not in axes), axes
        )
        self._flattened: dict[Step, Step] = {}

    def tensor(self, step: Step, axes: Sequence[str], **factors: Size) -> Tensor:
        """With its sizes by our own rules, which the importer can check against its framework's."""
        sizes = {"N": self._sizes["N"], "C": step.type.channels or 1, **factors}
        for letter, size in (("H", step.type.rows), ("W", step.type.columns)):
            given: Any = self._sizes[letter]
            sizes[letter] = size(given) if isinstance(size, LengthRule) else size
        return Tensor.of(step, axes, sizes)

    def add(
        self,
        op: str,
        operands: Sequence[Any],
        layer: Layer,
        *inputs: Step,
        **weights: Constant | None,
    ) -> Step:
        for each in inputs:
            check_computed(each)
            if each.op == "positions":
                raise Unsupported("it follows a table of positions, which must come last")
        graph = Graph()
        values = [graph.input(each.type) for each in inputs]
        is_join = isinstance(layer, Join)
        y = layer.join(graph, op, values) if is_join else layer.add_to(graph, op, *values)  # type: ignore[attr-defined]
        for node in graph.nodes:
            limits.check_node(node)
            limits.check_frame(node.y.type.channels or 1, None)
            needs_time = node.op.reads_lengths or node.op.windows() != (Window(), Window())
            if node.x.type.is_per_item and needs_time:
                raise Unsupported("it needs frames, but receives one vector for each item")
        like = next((each for each in inputs if each.type.is_ragged), inputs[0])
        is_flat = like.is_flat or y.type.is_per_item or op == "flatten"
        given = {key: each for key, each in weights.items() if each is not None}
        depth = 1 + max(each.depth for each in inputs)
        return Step(op, tuple(operands), y.type, is_flat, layer, inputs, given, depth)

    def flattened(self, x: Tensor) -> Tensor:
        """The same tensor, with our columns moved into our channels."""
        step, columns = x.step, x.step.type.columns
        if step.is_flat:
            return x
        if not isinstance(columns, int):
            raise Unsupported("it treats the two axes of an image differently")
        if step not in self._flattened:
            self._flattened[step] = self.add("flatten", (step,), Flatten(columns, self.dtype), step)
        names = {"C": "c", "W": "w"} if x.channels > 1 < columns else {"W": "C"}
        axes = [axis.translate(str.maketrans(names)) for axis in x.axes]
        return self.tensor(self._flattened[step], axes, c=x.channels, w=columns)

    def along_channels(self, x: Tensor, dim: int) -> Tensor:
        """The same tensor, where one of its axes is all of our channels."""
        if x.is_repeated:
            raise Unsupported("it receives an item's vector, repeated over time")
        x = self.flattened(x) if "W" in x.axes[dim] else x
        if x.axes[dim] != "C" * (x.channels > 1):
            raise Unsupported("it takes for channels an axis that is not the channels")
        return x

    def result(self, x: Tensor, name: str = "output") -> tuple[Step, IOSpec]:
        """The step that gives a tensor to the caller, and on which axes."""
        x = self.flattened(x) if "CW" in x.axes else x
        check_computed(x.step)
        spare = [letter for letter in "NCHW" if letter not in x.letters]
        for chosen in permutations(spare, x.axes.count("")):
            letters = iter(chosen)
            axes = "".join(axis or next(letters) for axis in x.axes)
            is_plain = len(axes) == len(x.axes) and axes.isupper() and not x.is_repeated
            if is_plain and axes.startswith("N"):
                return x.step, IOSpec(name, axes, self._named(axes))
        raise Unsupported(
            "its result must have the batch first, and then time, channels or frequencies, each "
            "as one axis"
        )

    def model(
        self,
        name: str,
        results: Sequence[tuple[Step, IOSpec]],
        weights: Any,
        runtime: Runtime,
        origin: str,
    ) -> Model:
        """`weights` is what the constants read."""
        if not are_compatible([step for step, _ in results]):
            raise Unsupported("it adds a table of positions, so it can have only one output")
        steps = in_order([step for step, _ in results])
        names = dict(zip(steps, _layer_names(steps), strict=True))
        layers = {names[step]: copy.deepcopy(step.layer) for step in steps if step.layer}
        order = _topology(steps, names, results, self.input.step)
        interface = Interface(self.source, tuple(spec for _, spec in results), None)
        model = Model(name, interface, layers, order, self.dtype, runtime, Origin(origin, []))
        model.load_state_dict(
            {
                f"{names[step]}.{key}": each.read(weights)
                for step in steps
                for key, each in step.weights.items()
            }
        )
        return model

    def _named(self, axes: str) -> tuple[str, ...]:
        return tuple(self._names[axis] for axis in axes)


def are_compatible(outputs: Sequence[Step]) -> bool:
    return len(outputs) == 1 or all(step.op != "positions" for step in outputs)


def check_computed(step: Step) -> None:
    if not step.is_computed:
        raise Unsupported(
            f"it needs a result ({step.op}) that exists only within a pooling or a norm"
        )


def in_order(last: Sequence[Step]) -> list[Step]:
    """Depth first, so that a branch is finished before the next begins."""
    done: dict[Step, None] = {}
    stack = [*reversed(last)]
    while stack:
        inputs = stack[-1].inputs
        if stack[-1].op == "add" and all(each.op in ("conv", "batchnorm2d") for each in inputs):
            # A shortcut goes first, so that the sum joins the block's last convolution.
            inputs = tuple(sorted(inputs, key=lambda each: each.depth))
        if missing := [each for each in inputs if each not in done]:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return [step for step in done if step.layer]


def _layer_names(steps: Sequence[Step]) -> Iterator[str]:
    """That of the module which holds its weights, where there is one."""
    used = Counter[str]()
    for number, step in enumerate(steps):
        own = next((each.name.rpartition(".")[0] for each in step.weights.values()), "")
        used[own] += 1
        yield own if own and used[own] == 1 else f"{own or step.op} {number}"


def _topology(
    steps: Sequence[Step],
    names: Mapping[Step, str],
    results: Sequence[tuple[Step, IOSpec]],
    first: Step,
) -> list[Part]:
    slots = {step: number for number, step in enumerate([first, *steps])}
    order: list[Part] = [Keep(0)]
    for previous, step in zip([first, *steps], steps, strict=False):
        if len(step.inputs) > 1:
            order.append(JoinNode(names[step], tuple(slots[each] for each in step.inputs)))
        else:
            order += [Recall(slots[step.inputs[0]])] * (step.inputs[0] is not previous)
            order.append(names[step])
        order.append(Keep(slots[step]))
    for step, spec in results if len(results) > 1 else ():
        order += [Recall(slots[step]), Keep(spec.name)]
    read: set[object] = {part.slot for part in order if isinstance(part, Recall)}
    read.update(slot for part in order if isinstance(part, JoinNode) for slot in part.slots)
    read.update(spec.name for _, spec in results)
    return [part for part in order if not isinstance(part, Keep) or part.slot in read]
