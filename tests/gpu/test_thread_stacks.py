"""The driver keeps the largest stack that any kernel has needed, for each thread of the GPU."""

import ctypes
from contextlib import ExitStack

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.compiler import Kernel, compile_kernel
from tests import reference
from tests.reference import assert_close, normal, weight_and_bias

HOARDER = """
extern "C" __global__ void hoard(int* target) {
  volatile int values[WORDS];
  for (int i = 0; i < WORDS; ++i) values[i] = i + 1;
  *target = values[*target];
}
"""


@pytest.fixture
def stack_bytes():
    """Reads the context's stack size, which starts as a new context's."""
    driver.device_count()
    limit = driver.cu.CUlimit.CU_LIMIT_STACK_SIZE
    with ExitStack() as owner, driver.using_context(driver.primary_context(owner, 0)):
        driver.call(driver.cu.cuCtxSetLimit, limit, 1024)
        yield lambda: driver.call(driver.cu.cuCtxGetLimit, limit)


@pytest.mark.parametrize("providers", [["cudnn"], ["cudnn", "kernels"]], ids="+".join)
@pytest.mark.parametrize("tune", ["heuristic", "measure", "search"])
def test_tuning_does_not_enlarge_them(stack_bytes, tmp_path, tune, providers):
    """For this, cuDNN 9.19 compiles an engine whose stacks would take 5 GiB of an H100."""
    rng = np.random.default_rng(0)
    x, (weight, bias) = normal(rng, (1, 384, 200, 1)), weight_and_bias(rng, (384, 384, 3, 1))
    settings = {"tune": tune, "providers": providers, "search_trials": 2, "cache_dir": tmp_path}
    with dw.Runtime("cuda", **settings) as runtime:
        y = dw.conv2d(x, weight, bias, activation="gelu", runtime=runtime)
    assert_close(y, reference.conv2d(x, weight, bias, activation="gelu"))
    assert stack_bytes() == 1024


def test_a_frame_is_measured_without_a_launch(stack_bytes, tmp_path):
    (tmp_path / "hoard.cu").write_text(HOARDER)
    architecture = "sm_{}{}".format(*driver.device_facts(0).capability)
    with ExitStack() as owner:
        stream, target = driver.create_stream(owner), ctypes.c_void_p(driver.zeros(owner, 4))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(target))

        def launcher(words):
            kernel = Kernel.of(tmp_path / "hoard.cu", "hoard", {"WORDS": words})
            function = driver.load_function(owner, compile_kernel(kernel, architecture), "hoard")
            return driver.launcher(function, 1, 1, arguments)

        def largest(*launches):
            return driver.largest_stack_frame(stream, lambda: [each(stream) for each in launches])

        small, large, written = launcher(64), launcher(2048), ctypes.c_int(-1)
        assert [largest(), largest(small), largest(small, large, small)] == [0, 256, 8192]
        driver.copy_to_host(ctypes.addressof(written), target.value, 4, stream)
    assert (written.value, stack_bytes()) == (0, 1024)
