"""cuDNN's engines as candidates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter

from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.cudnn import descriptors, engines
from dnnwrap.backends.cuda.cudnn.abi import Attr, Heuristic, Kind, NumericalNote, SplittingKnob
from dnnwrap.backends.cuda.cudnn.descriptors import Descriptor
from dnnwrap.backends.cuda.cudnn.engines import Configured, Engine, Offer, Target
from dnnwrap.backends.cuda.cudnn.handle import Handle
from dnnwrap.backends.cuda.cudnn.library import CudnnError
from dnnwrap.backends.cuda.cudnn.operation_graph import UIDS
from dnnwrap.backends.cuda.cudnn.problems import task_of
from dnnwrap.backends.cuda.kernels.probe import Probe
from dnnwrap.base import dtypes
from dnnwrap.base.caches import LRU
from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Candidate, Executable, Launch, Rejected, Space, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv

# Transforms spread a NaN over a whole tile; the others lose precision or repeatability.
_FORBIDDEN_NOTES = frozenset(
    {
        NumericalNote.DOWN_CONVERT_INPUTS,
        NumericalNote.REDUCED_PRECISION_REDUCTION,
        NumericalNote.NONDETERMINISTIC,
        NumericalNote.FFT,
        NumericalNote.WINOGRAD,
    }
)
# An engine that compiles at run time takes about a second to build. It seldom beats a precompiled
# one, so it competes only where there is none, and small work tries few.
_LARGE_MULTIPLY_ADDS = 1 << 30
_COMPILED_FOR_SMALL, _COMPILED_FOR_LARGE = 2, 8
GENERIC_ENGINE = 0  # thousands of times slower than the rest, so even timing it takes seconds
_VARIANT_PACKS_KEPT = 64
_ALIGNMENT = 256
# These split a sum between blocks, whose order may then vary from run to run. The numerical notes
# do not follow the knobs and two runs may agree by chance, so a search leaves them as suggested.
_HELD_KNOBS = frozenset(SplittingKnob)
_MOST_KNOB_VALUES = 64


class CudnnProvider:
    name = "cudnn"

    def __init__(self, target: Target, settings: Settings, probe: Probe | None = None) -> None:
        """With a profile for its target, it needs no probe, and its candidates cannot be built."""
        self._target = target
        self._settings = settings
        self._probe = probe

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if not (task := task_of(problem)):
            return []
        work = math.prod(task.y.shape) * task.op.fan_in
        is_large, searches = work >= _LARGE_MULTIPLY_ADDS, self._settings.tune == "search"
        modes = [Heuristic.A, *([Heuristic.B] if is_large or searches else []), Heuristic.FALLBACK]
        offers = [
            offer
            for offer in engines.offers(self._target, task, modes)
            if self._is_admissible(offer, task, workspace_limit)
        ]
        # An engine for integers may sum in floats, which only the probe finds out.
        is_doubtful = task.dtype == dtypes.INT8
        generic = [o for o in offers if o.engine.number == GENERIC_ENGINE and not o.compiles]
        offers = [offer for offer in offers if offer not in generic]
        if not searches:
            has_precompiled = not is_doubtful and any(not offer.compiles for offer in offers)
            most = (
                0 if has_precompiled else _COMPILED_FOR_LARGE if is_large else _COMPILED_FOR_SMALL
            )
            surplus = [offer for offer in offers if offer.compiles][most:]
            offers = [offer for offer in offers if offer not in surplus]
        # The probe may refuse all the others. Untimed, it would win over a separate epilogue.
        is_backup = is_doubtful or not (is_large or self._settings.tune == "heuristic")
        if not offers or (is_backup and "kernels" not in self._settings.providers):
            offers += generic
        return [
            self._candidate(task, offer.engine, offer.workspace, offer.compiles) for offer in offers
        ]

    def precompile(self, problems: Iterable[Problem], workspace_limit: int) -> None:
        """Its engines compile as their plans are built, which autotuning does in threads."""

    def lookup(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        """An engine's numerics were checked when it was offered, and hold for every size."""
        if not (task := task_of(problem)):
            return None
        held = owner.enter_context(ExitStack())
        try:
            named = Engine.named(engine)
            config, workspace, compiles = _configure(held, self._target, task, named)
        except CudnnError:
            return None
        if workspace > workspace_limit:
            return None
        candidate = self._candidate(task, named, workspace, compiles)

        def build(plan_owner: ExitStack) -> Executable:
            """Configuring is most of what a new shape costs, so it is not done again."""
            plan_owner.enter_context(held.pop_all())
            plan = engines.build_plan(plan_owner, self._target, config)
            return self._operation(plan_owner, task, named, plan, workspace, compiles)

        return candidate if compiles else replace(candidate, build=build)

    def space(self, problem: Problem, engine: str) -> Space | None:
        if not (task := task_of(problem)):
            return None
        try:
            named = Engine.named(engine)
            ranges = engines.knob_ranges(self._target, task, named.number)
        except CudnnError:
            return None
        given = dict(named.knobs)
        free = {k: each for k, each in ranges.items() if k not in _HELD_KNOBS and each[1:]}
        setting = {f"k{k}": given.get(k, each[0]) for k, each in free.items()}
        values = {f"k{k}": sorted({*_thinned(each), setting[f"k{k}"]}) for k, each in free.items()}

        def name(other: Mapping[str, int]) -> str:
            knobs = given | {k: other[f"k{k}"] for k in free}
            return Engine(named.number, tuple(sorted(knobs.items()))).name

        return Space(values, setting, name) if free else None

    def _is_admissible(self, offer: Offer, task: Task[Conv], workspace_limit: int) -> bool:
        forbidden = set(_FORBIDDEN_NOTES)
        if task.dtype == dtypes.FLOAT32 and not self._settings.allow_tf32:
            forbidden.add(NumericalNote.TENSOR_CORE)
        return offer.workspace <= workspace_limit and not offer.numerical_notes & forbidden

    def _candidate(
        self, task: Task[Conv], engine: Engine, workspace: int, compiles: bool
    ) -> Candidate:
        def build(owner: ExitStack, saved: bytes | None = None) -> Executable:
            handle = self._target
            assert isinstance(handle, Handle)
            with handle.for_a_worker() if compiles else nullcontext(handle) as target:
                if saved is None:
                    config = _configure(owner, target, task, engine).config
                    plan = engines.build_plan(owner, target, config)
                else:
                    plan = engines.restore_plan(owner, target, saved)
            return self._operation(owner, task, engine, plan, workspace, compiles)

        restore = build if compiles else None
        series = None if compiles else f"eng{engine.number}"
        return Candidate(
            self.name, engine.name, workspace, build, compiles, restore=restore, series=series
        )

    def _operation(
        self,
        owner: ExitStack,
        task: Task[Conv],
        engine: Engine,
        plan: Descriptor,
        workspace: int,
        compiles: bool,
    ) -> Executable:
        handle, probe = self._target, self._probe
        assert isinstance(handle, Handle) and probe is not None
        if engines.plan_workspace(plan) > workspace:
            raise Rejected("its plan needs more workspace than its engine declared")
        roles = [role for role in task.operands if role in UIDS]
        constants = {}
        if _needs_zero_bias(task, engine):
            constants["bias"] = driver.zeros(owner, task.op.out_channels * dtypes.INT32.itemsize)
        executable = _Executable(owner, handle, plan, roles, constants)

        def verify(tensors: TensorArgs, workspace_slot: int, addresses: Sequence[int]) -> None:
            launch = executable.bind(tensors, workspace_slot)
            probe.check(task, launch, tensors[0], addresses, self._settings.allow_tf32)

        def validate(stream: int) -> None:
            # Only a kernel that is compiled for its problem has a frame that can grow with it.
            # cuDNN does not count it as workspace. In 9.19, the float32 engine that fuses GELU has
            # 65 KiB for Whisper large-v3, which the driver would keep until the context ends.
            frame = executable.stack_frame(workspace, stream) if compiles else 0
            if frame > driver.USUAL_STACK_BYTES:
                raise Rejected(f"the driver would keep a stack of {frame} bytes for every thread")

        serialize = partial(engines.serialize_plan, plan)
        return Executable(executable.bind, verify, serialize, validate=validate)


def _needs_zero_bias(task: Task[Conv], engine: Engine) -> bool:
    """In cuDNN 9.19, the generic engine's int8 sums are right only where it adds a bias."""
    is_generic = engine.number == GENERIC_ENGINE
    return is_generic and task.dtype == dtypes.INT8 and not task.epilogue.bias


def _configure(owner: ExitStack, target: Target, task: Task[Conv], engine: Engine) -> Configured:
    if _needs_zero_bias(task, engine):
        task = replace(task, epilogue=replace(task.epilogue, bias=True))
    return engines.configure(owner, target, task, engine)


def _thinned(values: range) -> Sequence[int]:
    """A long range is a count or a size, of which its ends and the powers of two will do."""
    if not values[_MOST_KNOB_VALUES:]:
        return values
    powers = (1 << shift for shift in range(values[-1].bit_length()))
    return [values[0], *(power for power in powers if power in values), values[-1]]


class _Executable:
    """An execution plan with its recent variant packs, which cost more to make than a launch."""

    def __init__(
        self,
        owner: ExitStack,
        handle: Handle,
        plan: Descriptor,
        roles: list[str],
        constants: Mapping[str, int],
    ) -> None:
        self._handle = handle
        self._plan = plan
        self._roles = roles
        self._constants = constants  # the addresses of tensors that are not the task's
        self._packs: LRU[tuple[int, ...], tuple[Descriptor, ExitStack]] = LRU(
            _VARIANT_PACKS_KEPT, lambda pack: pack[1].close()
        )
        owner.callback(self._packs.clear)

    def bind(self, tensors: TensorArgs, workspace_slot: int) -> Launch:
        by_role = tensors[0]
        pick = itemgetter(*(by_role[role].slot for role in self._roles), workspace_slot)

        def launch(addresses: Sequence[int], stream: int) -> None:
            key = pick(addresses)
            pack, _ = self._packs.get(key) or self._packs.add(key, self._variant_pack(key))
            self._handle.execute(self._plan, pack, stream)

        return launch

    def stack_frame(self, workspace: int, stream: int) -> int:
        """Nothing runs, so the tensors need only addresses. A workspace's memset needs room."""
        offsets = [index * _ALIGNMENT for index in range(len(self._roles) + 1)]
        with ExitStack() as owner:
            start = driver.allocate(owner, offsets[-1] + max(workspace, _ALIGNMENT))
            pack, held = self._variant_pack(tuple(start + offset for offset in offsets))
            owner.enter_context(held)
            execute = partial(self._handle.execute, self._plan, pack, stream)
            return driver.largest_stack_frame(stream, execute)

    def _variant_pack(self, addresses: tuple[int, ...]) -> tuple[Descriptor, ExitStack]:
        attributes = {
            Attr.VARIANT_PACK_UNIQUE_IDS: [UIDS[role] for role in (*self._roles, *self._constants)],
            Attr.VARIANT_PACK_DATA_POINTERS: (*addresses[:-1], *self._constants.values()),
            Attr.VARIANT_PACK_WORKSPACE: addresses[-1],
        }
        with ExitStack() as owner:
            return descriptors.make(owner, Kind.VARIANT_PACK, attributes), owner.pop_all()
