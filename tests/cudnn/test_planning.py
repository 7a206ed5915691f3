"""The real cuDNN finalizes and plans our graphs for an H100 that is not here."""

import re
from collections import Counter
from contextlib import ExitStack

import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda.cudnn import descriptors, engines, library, operation_graph
from dnnwrap.backends.cuda.cudnn.abi import Attr, Heuristic, Kind, NumericalNote
from dnnwrap.backends.cuda.cudnn.provider import CudnnProvider
from dnnwrap.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from dnnwrap.base.settings import Settings
from dnnwrap.io import profile_file
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape, TensorSpec
from dnnwrap.ir.window import Window
from dnnwrap.lowering.fusion_options import fusion_options
from dnnwrap.lowering.program import Signature
from dnnwrap.lowering.protocols import OutOfMemory
from dnnwrap.lowering.schedule import schedule
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.reductions import Statistics
from tests.networks import NARROW

H100 = profile_file.read("h100").gpu.cudnn_description
LIMIT = 64 << 20
SHAPE, CONV = Shape(4, 499, 39, 256), Conv(256, 256, Window(3, 2), Window(3, 2))
FUSED = Epilogue(bias=True, activation="relu")


@pytest.fixture(scope="module")
def h100():
    with ExitStack() as owner:
        yield engines.Profile(owner, H100)


def assert_plans(h100, task, count=2):
    candidates = CudnnProvider(h100, Settings()).candidates((task,), LIMIT)
    assert candidates
    for candidate in candidates[:count]:
        with ExitStack() as owner:
            config = engines.configure(
                owner, h100, task, engines.Engine.named(candidate.engine)
            ).config
            workspace = engines.plan_workspace(engines.build_plan(owner, h100, config))
        assert workspace <= candidate.workspace <= LIMIT


def test_statistics_are_left_to_our_kernels(h100):
    conv = Task(Conv(64, 32), Shape(4, 16, 16, 64), FLOAT16)
    problem = (conv, Task(Statistics(), Shape(4, 16, 16, 32), FLOAT16))
    assert CudnnProvider(h100, Settings()).candidates(problem, LIMIT) == []


def test_a_users_activation_is_left_to_our_kernels(h100):
    function = dw.elementwise("template <typename T> T relu(T x) { return -x; }").function
    problem = (Task(CONV, SHAPE, FLOAT16, Epilogue(activation=function)),)
    assert CudnnProvider(h100, Settings()).candidates(problem, LIMIT) == []


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (summary.name, dtype)
        for summary in dw.list_models()
        for dtype in (["float16"] if summary.name in NARROW else ["float32", "float16", "bfloat16"])
    ],
)
def test_every_convolution_of_every_model_is_planned(h100, name, dtype):
    program = dw.load(name, "random", dtype, device="cpu").dense_call().program
    x, y = Shape(4, 64, 64, 3), Shape(4, 2, 2, 512)
    image = Signature(program.token, tuple(TensorSpec(each, program.dtype) for each in (x, y)))
    items = schedule(program, program.packed_signature(512) if program.packer else image)
    problems = {group.problem for option in fusion_options(items) for group in option.groups()}
    tasks = [task for task, *rest in problems if isinstance(task.op, Conv) and not rest]
    assert len(tasks) >= 4
    for task in tasks:
        # The others' engines compile, which takes a driver.
        if task.epilogue.activation in (None, "relu"):
            assert_plans(h100, task)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize(
    ("conv", "epilogue"),
    [
        (CONV, Epilogue(True, True, "relu")),
        (Conv(256, 64, Window(3, 1, 2, 2, 0), Window(5, 3, 1, 0, 4)), Epilogue()),
        (Conv(256, 256, Window(3, 2, 1, 1, 1), Window(3, 2, 1, 1, 1), groups=256), Epilogue()),
        (Conv(256, 24, Window(1, 2), Window(1, 2), groups=4), Epilogue()),
    ],
)
def test_residuals_padding_dilation_and_groups_are_planned(h100, dtype, conv, epilogue):
    assert_plans(h100, Task(conv, SHAPE._replace(batch=1), dtype, epilogue))


@pytest.mark.parametrize("activation", [name for name, each in ACTIVATIONS.items() if each.cudnn])
def test_a_graph_with_any_activation_finalizes(activation):
    task = Task(CONV, SHAPE, FLOAT16, Epilogue(True, True, activation))
    with ExitStack() as owner:
        assert operation_graph.build(
            owner, descriptors.Shared(owner), task, {}
        )  # cuDNN's refusal would raise


def test_engines_are_dropped_by_workspace_and_by_numerics(h100):
    task = Task(CONV, SHAPE, FLOAT32, FUSED)
    offered = engines.offers(h100, task, [Heuristic.A, Heuristic.B, Heuristic.FALLBACK])
    tf32 = {o.engine.name for o in offered if NumericalNote.TENSOR_CORE in o.numerical_notes}
    hungry = {o.engine.name for o in offered if o.workspace > 0}

    def kept(limit, **settings):
        provider = CudnnProvider(h100, Settings(**settings))
        return {candidate.engine for candidate in provider.candidates((task,), limit)}

    assert kept(LIMIT)
    assert not kept(LIMIT) & tf32
    assert kept(LIMIT, allow_tf32=True) & tf32
    assert kept(1 << 40, allow_tf32=True) & hungry
    assert not kept(0, allow_tf32=True) & hungry


def test_an_engine_is_recalled_at_another_size_and_its_plan_survives_as_json(h100):
    provider, other = CudnnProvider(h100, Settings()), SHAPE._replace(rows=777)
    name = provider.candidates((Task(CONV, SHAPE, FLOAT16, FUSED),), LIMIT)[0].engine
    task = Task(CONV, other, FLOAT16, FUSED)
    with ExitStack() as owner:
        recalled = provider.lookup(owner, (task,), name, LIMIT)
        config = engines.configure(owner, h100, task, engines.Engine.named(name)).config
        saved = engines.serialize_plan(engines.build_plan(owner, h100, config))
        assert (
            engines.plan_workspace(engines.restore_plan(owner, h100, saved)) == recalled.workspace
        )
        with pytest.raises(dw.DeviceError):
            engines.restore_plan(owner, h100, b"{}\0")


def test_another_setting_of_an_engines_knobs_is_recalled_and_planned(h100):
    provider, task = CudnnProvider(h100, Settings()), Task(CONV, SHAPE, FLOAT16, FUSED)
    first = provider.candidates((task,), LIMIT)[0].engine
    space = provider.space((task,), first)
    assert space.name(space.setting) == first
    names = {
        space.name({**space.setting, knob: value})
        for knob, values in space.values.items()
        for value in values
    }
    with ExitStack() as owner:
        valid = {name for name in names if provider.lookup(owner, (task,), name, LIMIT)}
        assert {first} < valid < names
        other = min(valid - {first})
        assert provider.space((task,), other).name(space.setting) == first
        config = engines.configure(owner, h100, task, engines.Engine.named(other)).config
        assert engines.plan_workspace(engines.build_plan(owner, h100, config)) <= LIMIT


def test_knobs_that_split_a_sum_stay_as_cudnn_suggested_them(h100):
    provider = CudnnProvider(h100, Settings(tune="search", allow_tf32=True))
    problem, split = (Task(CONV, SHAPE, FLOAT32),), 0
    for candidate in provider.candidates(problem, 1 << 40):
        if space := provider.space(problem, candidate.engine):
            assert not {"k12", "k15", "k17", "k38"} & set(space.values)
            assert all(space.setting[knob] in each for knob, each in space.values.items())
            other = space.name({knob: each[-1] for knob, each in space.values.items()})
            for part in re.findall(r"_k1[257]=-?\d+", candidate.engine):
                assert part in other
                split += 1
    assert split


def test_a_huge_range_is_thinned(h100, monkeypatch):
    monkeypatch.setattr(engines, "knob_ranges", lambda *_: {2: range(3, 2**63), 3: range(1)})
    problem = (Task(CONV, SHAPE, FLOAT16),)
    space = CudnnProvider(h100, Settings()).space(problem, "eng11_k2=5")
    assert space.values == {"k2": [3, 4, 5, *(2**n for n in range(3, 63)), 2**63 - 1]}


@pytest.mark.parametrize("name", ["direct", "", "eng9999", "eng11_k2"])
def test_a_name_that_is_no_engines_has_no_candidate_and_no_knobs(h100, name):
    provider, problem = CudnnProvider(h100, Settings()), (Task(CONV, SHAPE, FLOAT16, FUSED),)
    with ExitStack() as owner:
        assert provider.lookup(owner, problem, name, LIMIT) is None
    assert provider.space(problem, name) is None


def test_a_failure_carries_cudnns_own_words():
    with ExitStack() as owner, pytest.raises(dw.DeviceError) as raised:
        descriptors.make(owner, Kind.TENSOR, {Attr.TENSOR_UNIQUE_ID: 1})
    assert raised.match(r"finalize TENSOR: CUDNN_STATUS_BAD_PARAM\w* \(.+")


@pytest.mark.parametrize(("status", "where"), [(4003, "HOST"), (4004, "DEVICE")])
def test_a_lack_of_memory_is_not_held_against_an_engine(status, where):
    with pytest.raises(OutOfMemory, match=f"cannot plan: .*{where}_ALLOCATION_FAILED"):
        library.load().check(status, "plan")


def test_every_descriptor_is_released(monkeypatch):
    functions, calls = library.load().c, Counter()
    for name in ("cudnnBackendCreateDescriptor", "cudnnBackendDestroyDescriptor"):
        real = getattr(functions, name)
        monkeypatch.setattr(functions, name, lambda *a, n=name, f=real: calls.update([n]) or f(*a))
    with ExitStack() as owner:
        h100 = engines.Profile(owner, H100)
        assert_plans(h100, Task(CONV, SHAPE, FLOAT16, FUSED))
        task = Task(CONV, SHAPE, FLOAT16)
        assert CudnnProvider(h100, Settings()).lookup(owner, (task,), "eng9999", LIMIT) is None
    created, destroyed = calls.values()
    assert created == destroyed > 0


def test_doctor_says_which_cudnn_was_loaded():
    [finding] = [each for each in dw.doctor() if each.check == "cudnn"]
    assert finding.status == "ok"
    assert library.load().path in finding.detail


@pytest.mark.parametrize("providers", [["cudnn"], ["cudnn", "kernels"]])
@pytest.mark.parametrize(
    "task",
    [
        Task(Conv(2051, 2), Shape(1, 1, 1, 2051), INT8),
        Task(Conv(16, 16, Window(3)), Shape(3, 11, 5, 16), FLOAT16),
    ],
)
def test_the_generic_engine_is_a_backup_only_where_nothing_else_can_be(h100, task, providers):
    provider = CudnnProvider(h100, Settings.parse({"providers": providers}))
    numbers = {engines.Engine.named(c.engine).number for c in provider.candidates((task,), LIMIT)}
    assert numbers - {0}
    assert (0 in numbers) == (providers == ["cudnn"])


def test_untimed_floats_get_no_generic_backup(h100):
    task = Task(Conv(16, 16, Window(3)), Shape(3, 11, 5, 16), FLOAT16)
    provider = CudnnProvider(h100, Settings.parse({"providers": ["cudnn"], "tune": "heuristic"}))
    numbers = {engines.Engine.named(c.engine).number for c in provider.candidates((task,), LIMIT)}
    assert numbers
    assert 0 not in numbers
