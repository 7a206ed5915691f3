"""cuDNN's engines for a task: listed as plain values, and built into execution plans."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from dnnwrap.backends.cuda.cudnn import descriptors, operation_graph
from dnnwrap.backends.cuda.cudnn.abi import Attr, BehaviorNote, Heuristic, Kind
from dnnwrap.backends.cuda.cudnn.descriptors import Descriptor, Shared, blank, make
from dnnwrap.backends.cuda.cudnn.handle import Handle
from dnnwrap.backends.cuda.cudnn.library import CudnnError
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv

_MOST_KNOBS = 64
_NAME = re.compile(r"eng[0-9]{1,9}(_k[0-9]{1,9}=-?[0-9]{1,18})*")


class Profile:
    """A GPU that is not here, as cuDNN's JSON description of it. It can plan but not run."""

    def __init__(self, owner: ExitStack, json: str) -> None:
        attributes = {Attr.DEVICEPROP_JSON_REPRESENTATION: json.encode() + b"\0"}
        self.descriptor = make(owner, Kind.DEVICEPROP, attributes)
        self.shared = Shared(owner)


Target = Handle | Profile


def describe_device(device: int) -> str:
    """The JSON that a Profile is made from. This makes no context on the device."""
    with ExitStack() as owner:
        described = make(owner, Kind.DEVICEPROP, {Attr.DEVICEPROP_DEVICE_ID: device})
        attr = Attr.DEVICEPROP_JSON_REPRESENTATION
        text = descriptors.values(described, attr, descriptors.count(described, attr))
    return text.rstrip(b"\0").decode()


class Engine(NamedTuple):
    """An engine with its knobs set."""

    number: int
    knobs: tuple[tuple[int, int], ...]

    @property
    def name(self) -> str:
        """As cuDNN's own logs and errata spell it."""
        return f"eng{self.number}" + "".join(f"_k{knob}={value}" for knob, value in self.knobs)

    @classmethod
    @functools.lru_cache(256)
    def named(cls, name: str) -> "Engine":
        if not _NAME.fullmatch(name):
            raise CudnnError(f"cuDNN has no engine named {name!r}")
        number, *rest = map(int, re.findall(r"-?\d+", name))
        return cls(number, tuple(zip(rest[::2], rest[1::2], strict=True)))


class Offer(NamedTuple):
    """What cuDNN says of an engine before it is built."""

    engine: Engine
    workspace: int
    numerical_notes: frozenset[int]
    compiles: bool


class Configured(NamedTuple):
    config: Descriptor
    workspace: int
    compiles: bool


def offers(target: Target, task: Task[Conv], modes: Sequence[Heuristic]) -> list[Offer]:
    """What the heuristics suggest, best first."""
    found: dict[Engine, Offer] = {}
    with ExitStack() as owner:
        graph = _graph(owner, target, task)
        knobs = [blank(owner, Kind.KNOB_CHOICE) for _ in range(_MOST_KNOBS)]
        for mode in modes:
            for config in _suggested(owner, target, graph, mode):
                with suppress(CudnnError):  # a suggestion may not support the task after all
                    offer = _described(owner, config, knobs)
                    found.setdefault(offer.engine, offer)
    return list(found.values())


def _workspace(config: Descriptor) -> int:
    return descriptors.value(config, Attr.ENGINECFG_WORKSPACE_SIZE)


def _compiles(engine: Descriptor) -> bool:
    return BehaviorNote.RUNTIME_COMPILATION in descriptors.values(engine, Attr.ENGINE_BEHAVIOR_NOTE)


def build_plan(owner: ExitStack, target: Target, config: Descriptor) -> Descriptor:
    return _plan(owner, target, {Attr.EXECUTION_PLAN_ENGINE_CONFIG: config})


def restore_plan(owner: ExitStack, target: Target, saved: bytes) -> Descriptor:
    return _plan(owner, target, {Attr.EXECUTION_PLAN_JSON_REPRESENTATION: saved})


def serialize_plan(plan: Descriptor) -> bytes:
    """As JSON, with any kernel that was compiled for it."""
    attr = Attr.EXECUTION_PLAN_JSON_REPRESENTATION
    return descriptors.values(plan, attr, descriptors.count(plan, attr))


def plan_workspace(plan: Descriptor) -> int:
    return descriptors.value(plan, Attr.EXECUTION_PLAN_WORKSPACE_SIZE)


def _plan(owner: ExitStack, target: Target, content: dict[Attr, object]) -> Descriptor:
    device = _profile(target, Attr.EXECUTION_PLAN_DEVICEPROP) | _handle(
        target, Attr.EXECUTION_PLAN_HANDLE
    )
    return make(owner, Kind.EXECUTION_PLAN, device | content)


def _handle(target: Target, attr: Attr) -> dict[Attr, object]:
    return {attr: target.pointer} if isinstance(target, Handle) else {}


def _profile(target: Target, attr: Attr) -> dict[Attr, object]:
    return {attr: target.descriptor} if isinstance(target, Profile) else {}


def _graph(owner: ExitStack, target: Target, task: Task[Conv]) -> Descriptor:
    handle = _handle(target, Attr.OPERATIONGRAPH_HANDLE)
    return operation_graph.build(owner, target.shared, operation_graph.restated(task), handle)


def _suggested(
    owner: ExitStack, target: Target, graph: Descriptor, mode: Heuristic
) -> Iterator[Descriptor]:
    attributes = {Attr.ENGINEHEUR_OPERATION_GRAPH: graph, Attr.ENGINEHEUR_MODE: mode}
    with suppress(CudnnError):  # how a mode says that it has nothing for this graph
        query = make(
            owner, Kind.ENGINEHEUR, attributes | _profile(target, Attr.ENGINEHEUR_DEVICEPROP)
        )
        count = descriptors.count(query, Attr.ENGINEHEUR_RESULTS)
        blanks = [blank(owner, Kind.ENGINECFG) for _ in range(count)]
        yield from descriptors.fill(query, Attr.ENGINEHEUR_RESULTS, blanks)


def _described(owner: ExitStack, config: Descriptor, blank_knobs: Sequence[Descriptor]) -> Offer:
    [engine] = descriptors.fill(config, Attr.ENGINECFG_ENGINE, [blank(owner, Kind.ENGINE)])
    knobs = sorted(
        (
            descriptors.value(choice, Attr.KNOB_CHOICE_KNOB_TYPE),
            descriptors.value(choice, Attr.KNOB_CHOICE_KNOB_VALUE),
        )
        for choice in descriptors.fill(config, Attr.ENGINECFG_KNOB_CHOICES, blank_knobs)
    )
    return Offer(
        Engine(descriptors.value(engine, Attr.ENGINE_GLOBAL_INDEX), tuple(knobs)),
        _workspace(config),
        frozenset(descriptors.values(engine, Attr.ENGINE_NUMERICAL_NOTE)),
        _compiles(engine),
    )


def knob_ranges(target: Target, task: Task[Conv], number: int) -> dict[int, range]:
    """What each knob of an engine may be set to. Most combinations are not supported."""
    facts = (
        Attr.KNOB_INFO_TYPE,
        Attr.KNOB_INFO_MINIMUM_VALUE,
        Attr.KNOB_INFO_MAXIMUM_VALUE,
        Attr.KNOB_INFO_STRIDE,
    )
    ranges = {}
    with ExitStack() as owner:
        engine = _engine(owner, target, task, number)
        blanks = [blank(owner, Kind.KNOB_INFO) for _ in range(_MOST_KNOBS)]
        for info in descriptors.fill(engine, Attr.ENGINE_KNOB_INFO, blanks):
            knob, least, most, stride = (descriptors.value(info, fact) for fact in facts)
            ranges[knob] = range(least, most + 1, max(stride, 1))
    return ranges


def _engine(owner: ExitStack, target: Target, task: Task[Conv], number: int) -> Descriptor:
    identity = {
        Attr.ENGINE_OPERATION_GRAPH: _graph(owner, target, task),
        Attr.ENGINE_GLOBAL_INDEX: number,
        **_profile(target, Attr.ENGINE_DEVICEPROP),
    }
    return make(owner, Kind.ENGINE, identity)


def configure(owner: ExitStack, target: Target, task: Task[Conv], engine: Engine) -> Configured:
    made = _engine(owner, target, task, engine.number)
    attributes: dict[Attr, object] = {Attr.ENGINECFG_ENGINE: made}
    if engine.knobs:
        choices = [target.shared.get(owner, _knob, *knob) for knob in engine.knobs]
        attributes[Attr.ENGINECFG_KNOB_CHOICES] = choices
    config = make(owner, Kind.ENGINECFG, attributes)
    return Configured(config, _workspace(config), _compiles(made))


def _knob(owner: ExitStack, knob: int, value: int) -> Descriptor:
    choice = {Attr.KNOB_CHOICE_KNOB_TYPE: knob, Attr.KNOB_CHOICE_KNOB_VALUE: value}
    return make(owner, Kind.KNOB_CHOICE, choice)
