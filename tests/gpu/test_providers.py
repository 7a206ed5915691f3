"""Each provider and each of our kernels alone, whether or not it would win."""

from contextlib import ExitStack

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends import devices
from dnnwrap.base.settings import Settings
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import Window
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.protocols import Rejected
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import Unpack
from dnnwrap.tuning.benchmark_inputs import BenchmarkInputs
from tests import reference
from tests.reference import DTYPES, assert_close, normal, weight_and_bias


@pytest.fixture(scope="module")
def backend():
    opened = devices.open_backend(0, Settings(), dw.Runtime().store)
    entered = opened.enter(opened.stream)
    yield opened
    opened.leave(opened.stream, entered)
    opened.close()


def read(backend, trial, task, role):
    spec = task.operands[role]
    values = np.empty(spec.shape, spec.dtype)
    address = trial.addresses[trial.tensors[0][role].slot]
    if task.is_segmented(role):
        address = segment_table.read(address)[1][0].segment.target
    backend.read(address, values, backend.stream)
    return values.transpose(0, 3, 1, 2)


def tensors_after(backend, task, candidate):
    with ExitStack() as owner:
        trial = BenchmarkInputs(backend, owner, (task,), candidate.workspace)
        launch = candidate.build(owner).bind(trial.tensors, trial.workspace_slot)
        launch(trial.addresses, backend.stream)
        return [read(backend, trial, task, role) for role in task.operands]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "conv"),
    [
        (Shape(3, 37, 21, 1), Conv(1, 256, Window(3, 2), Window(3, 2))),
        (Shape(2, 300, 1, 1), Conv(1, 1036, Window(10, 5, 1, 2, 7))),
        (Shape(2, 19, 23, 1), Conv(1, 5, Window(7, 2, 1, 3, 3), Window(7, 1, 2, 0, 4))),
        (Shape(3, 21, 19, 48), Conv(48, 132, Window(3, 2, 1, 1, 0), Window(2, 1, 2, 2, 1))),
        (Shape(5, 61, 1, 32), Conv(32, 256, Window(3, 2))),
        (Shape(2, 9, 9, 12), Conv(12, 6, Window(3), Window(3), groups=3)),
    ],
)
def test_every_offer_of_our_kernels_is_right(backend, dtype, shape, conv):
    task = Task(conv, shape, np.dtype(DTYPES[dtype]), Epilogue(True, True, "silu"))
    windows = conv.windows()
    candidates = backend.providers[0].candidates((task,), 64 << 20)
    assert candidates
    for candidate in candidates:
        x, weight, bias, residual, y = tensors_after(backend, task, candidate)
        expected = reference.conv2d(
            *(x, weight, bias.ravel(), [each.stride for each in windows]),
            *([(each.before, each.after) for each in windows], [each.dilation for each in windows]),
            *(conv.groups, "silu", residual),
        )
        assert_close(y, expected, dtype)


def test_the_probe_passes_just_the_engines_that_keep_nan(backend):
    conv = Conv(1, 256, Window(3, 2), Window(3, 2))
    task = Task(conv, Shape(4, 101, 80, 1), np.dtype("float16"), Epilogue(True, False, "relu"))
    verdicts = []
    for candidate in backend.providers[1].candidates((task,), 64 << 20):
        with ExitStack() as owner:
            trial = BenchmarkInputs(backend, owner, (task,), candidate.workspace)
            try:
                operation = candidate.build(owner)
            except Rejected:
                continue
            addresses = list(trial.addresses)
            addresses[trial.tensors[0]["x"].slot] = backend.place(
                owner, np.full(task.shape, np.nan, np.float16)
            )
            operation.bind(trial.tensors, trial.workspace_slot)(addresses, backend.stream)
            keeps_nan = bool(np.isnan(read(backend, trial, task, "y")).all())
            try:
                operation.verify(trial.tensors, trial.workspace_slot, trial.addresses)
                verdicts.append((keeps_nan, True))
            except Rejected:
                verdicts.append((keeps_nan, False))
    assert (True, True) in verdicts
    assert (False, True) not in verdicts


@pytest.mark.parametrize("provider", ["cudnn", "kernels"])
@pytest.mark.parametrize("tune", ["heuristic", "measure"])
def test_a_pinned_provider_runs_every_convolution(provider, tune):
    rng = np.random.default_rng(0)
    state, x = reference.wenet_checkpoint("wenet-conv2d4", rng), normal(rng, (2, 67, 80))
    with dw.Runtime("cuda", providers=[provider], tune=tune) as runtime:
        model = dw.load("wenet-conv2d4", state, "float16", runtime)
        assert_close(model(x), reference.wenet("wenet-conv2d4", state, x), "float16")
        steps = dw.explain(model, 2, 67).steps
    assert [s.provider for s in steps for label in s.fused if label == "conv"] == [provider] * 3


def test_untimed_a_candidate_of_low_priority_does_not_win_by_saving_a_launch():
    with dw.Runtime("cuda", tune="heuristic") as runtime:
        steps = dw.explain(dw.load("wenet-conv2d4", "random", "float16", runtime), 2, 67).steps
    assert [step.provider for step in steps if "conv" in step.fused][-1] == "cudnn"


def test_tf32_is_used_only_on_request():
    rng = np.random.default_rng(0)
    x, (weight, bias) = normal(rng, (4, 256, 33, 33)), weight_and_bias(rng, (256, 256, 3, 3))
    expected, errors = reference.conv2d(x, weight, bias), []
    for allow_tf32 in (False, True):
        with dw.Runtime("cuda", allow_tf32=allow_tf32) as runtime:
            y = dw.conv2d(x, weight, bias, runtime=runtime)
        errors.append(np.linalg.norm(y - expected) / np.linalg.norm(expected))
    assert errors[0] < 1e-5 < errors[1] < 1e-3


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(dw.DeviceError, match="there is no cuda:99"):
        dw.Runtime("cuda:99")


def test_doctor_finds_the_gpu_and_cudnn():
    findings = {finding.check: finding for finding in dw.doctor()}
    assert {findings[check].status for check in ("driver", "cudnn", "cuda:0")} == {"ok"}
    assert "libcudnn.so" in findings["cudnn"].detail


def test_every_offer_for_unpacking_is_right(backend):
    task = Task(
        Unpack(), Shape(1, 1501, 1, 288), np.dtype("float16"), Epilogue(bias=True), alignment=1
    )
    candidates = backend.providers[0].candidates((task,), 0)
    assert len(candidates) > 1
    for candidate in candidates:
        x, bias, *_, y = tensors_after(backend, task, candidate)
        assert_close(y, x.astype(float) + bias, "float16")
