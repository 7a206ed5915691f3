"""What a capture holds and moves. The emulator runs its launches at once, and replays nothing."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.backends.cuda import driver, graphs
from dnnwrap.base.arrays import at_address
from tests import emulator
from tests.graphs import with_statistics
from tests.reference import normal


class Capture:
    is_open = has_died = False


@pytest.fixture
def capture(builds, monkeypatch):
    state = Capture()
    with emulator.installed(builds), monkeypatch.context() as patch:
        patch.setattr(emulator._DeviceAdapter, "stream", lambda *_: 7)
        patch.setattr(driver, "is_capturing", lambda stream: state.is_open and stream == 7)
        patch.setattr(graphs, "capture_of", lambda stream: 1)
        patch.setattr(graphs, "watch", lambda stream: lambda: state.has_died)
        yield state


def weights_of(plan):
    return [each.weight() for each in plan._locations if each.weight]


def on_gpu(*shape):
    return normal(np.random.default_rng(0), shape, "float16").view(emulator.DeviceArray)


def test_a_capture_has_its_own_arena_and_holds_the_device_until_it_dies(capture):
    runtime = dw.Runtime("cuda", providers=["kernels"], tune="heuristic")
    model = dw.load("wenet-conv2d4", "random", "float16", runtime, params={"width": 32})
    x = on_gpu(2, 40, 80)
    image, weight = (on_gpu(n, 2, 2, 32).transpose(0, 3, 1, 2) for n in (3, 32))
    plan, *tensors = with_statistics(runtime, image, weight)
    streams = [model.stream() for _ in range(2)]
    for stream in streams:
        stream.push(x[0, :8]), stream.push(x[0, 8:16])

    def calls(stream):
        pushed = [stream.push(chunk) for chunk in (x[0, 16:24], x[0, 24:32])]
        sums = plan.execute(dict(zip(tensors, (image, weight), strict=True)))
        return [model(x, [40, 20])[0], *pushed, *sums]

    expected, executor, closed = calls(streams[0]), runtime.executor(), []
    arena = executor.plans.arena
    scratch = at_address(arena.address, (arena.size,), (1,), np.dtype("u1"))
    scratch[:], capture.is_open = 0xFF, True
    for found, same in zip(calls(streams[1]), expected, strict=True):
        assert_array_equal(found, same)
    assert (scratch == 0xFF).all()
    with pytest.raises(dw.InputError, match="no plan yet"):
        model(on_gpu(9, 400, 80))
    capture.is_open = False
    assert_array_equal(*(stream.push(x[0, 32:]) for stream in streams))

    executor.backend._retained.callback(closed.append, "device")
    *_, plan = (plan for _, plan in executor.plans._all() if weights_of(plan))
    plan.held.stack.callback(closed.append, "plan")
    executor.plans.weights.until_dead(weights_of(plan)[0]).callback(closed.append, "weight")
    runtime.close()
    assert not closed
    capture.has_died = True
    for _ in range(1000):
        time.sleep(0.01 * ("device" not in closed))
    assert (sorted(closed[:2]), closed[2:]) == (["plan", "weight"], ["device"])
