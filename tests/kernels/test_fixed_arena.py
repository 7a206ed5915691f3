"""A GPU without virtual memory management, in the emulator. tests/gpu has the same on a card."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.backends.cuda import driver, graphs
from dnnwrap.lowering.protocols import OutOfMemory
from tests import emulator
from tests.reference import assert_close, normal

LIMIT = 3 << 20


class Gpu:
    """It has this much room for one block, and lists those that it gave."""

    def __init__(self):
        self.room, self.blocks, self.is_capturing = LIMIT, [], False
        self.graph_has_died = False

    def allocate(self, owner, nbytes):
        if nbytes > self.room:
            raise OutOfMemory("cuMemAlloc failed")
        self.blocks.append(nbytes)
        return emulator._allocate(owner, nbytes)


@pytest.fixture
def gpu(builds, monkeypatch):
    gpu = Gpu()
    with emulator.installed(builds), monkeypatch.context() as patch:
        patch.setattr(driver, "has_virtual_memory", lambda _: False)
        for name in ("page_size", "reserve_addresses", "map_memory"):
            patch.setattr(driver, name, None)
        patch.setattr(driver, "allocate", gpu.allocate)
        patch.setattr(emulator._DeviceAdapter, "stream", lambda *_: 7)
        patch.setattr(driver, "is_capturing", lambda stream: gpu.is_capturing and stream == 7)
        patch.setattr(graphs, "capture_of", lambda stream: 1)
        patch.setattr(graphs, "watch", lambda stream: lambda: gpu.graph_has_died)
        yield gpu


@pytest.fixture
def runtime(gpu):
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic", arena_limit=LIMIT) as own:
        yield own


def wenet(runtime):
    return dw.load("wenet-conv2d4", "random", "float16", runtime, params={"width": 32})


def frames(count):
    return normal(np.random.default_rng(0), (2, count, 80), "float16")


def test_the_first_plan_allocates_all_of_it_and_a_lack_of_room_is_no_lasting_harm(gpu, runtime):
    model, on_cpu = wenet(runtime), wenet(dw.Runtime("cpu"))
    assert runtime.stats().arena_bytes == 0
    gpu.room = LIMIT - 1
    with pytest.raises(dw.DeviceError, match=r"no virtual memory.* 3 MiB .*lower arena_limit"):
        model(frames(20))
    gpu.room = LIMIT
    for count in (20, 90, 20):
        assert_close(model(frames(count)), on_cpu(frames(count)).astype(float), "float16")
    assert gpu.blocks.count(LIMIT) == runtime.stats().arena_allocations == 1
    assert runtime.stats().arena_bytes == LIMIT


def test_a_capture_takes_what_the_plans_need_even_one_made_meanwhile(gpu, runtime):
    model, cache = wenet(runtime), runtime.executor().plans
    for count in (20, 90):
        x = frames(count).view(emulator.DeviceArray)
        gpu.is_capturing = False
        expected = model(x)
        gpu.is_capturing, gpu.blocks = True, []
        assert_array_equal(model(x), expected)
        assert max(gpu.blocks) == cache.largest_arena() < LIMIT // 4
    gpu.is_capturing, gpu.graph_has_died = False, True
    for _ in range(1000):  # its memory must be freed while the emulator is installed
        time.sleep(0.01 * bool(runtime.executor()._captures._live))
