"""The driver keeps the largest stack that any kernel has needed, for each thread of the GPU."""

import ctypes
import json
import re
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
#pragma unroll 1  // or else a compiler may do without the array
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
    """For this, cuDNN 9.19 compiles an engine whose stacks would take 4 GiB of an H100."""
    rng = np.random.default_rng(0)
    x, (weight, bias) = normal(rng, (1, 384, 200, 1)), weight_and_bias(rng, (384, 384, 3, 1))
    settings = {"tune": tune, "providers": providers, "search_trials": 2, "cache_dir": tmp_path}
    with dw.Runtime("cuda", **settings) as runtime:
        y = dw.conv2d(x, weight, bias, activation="gelu", runtime=runtime)
    assert_close(y, reference.conv2d(x, weight, bias, activation="gelu"))
    assert stack_bytes() == 1024


def test_nor_does_another_kernel_in_a_tuned_size_class(stack_bytes, tmp_path):
    """A kernel that spans all 80 columns reaches cuDNN as one of 80 channels."""
    rng = np.random.default_rng(0)
    weight = weight_and_bias(rng, (32, 1, 3, 80))[0]
    settings = {"tune": "heuristic", "providers": ["cudnn"], "cache_dir": tmp_path}
    for _ in range(2):  # the second restores what the first compiled
        with dw.Runtime("cuda", **settings) as runtime:
            for columns in (81, 80):
                x, graph = normal(rng, (1, 1, 200, columns)), dw.Graph()
                given = {graph.tensor_like(each): each for each in (x, weight)}
                [y] = runtime.build(graph, [graph.gelu(graph.conv_fprop(*given))]).execute(given)
                assert_close(y, reference.conv2d(x, weight, activation="gelu"))
        assert stack_bytes() == 1024


def test_compiled_engines_with_a_usual_frame_still_compete(tmp_path):
    rng = np.random.default_rng(0)
    given = (normal(rng, (1, 384, 200, 1)), *weight_and_bias(rng, (384, 384, 3, 1)))
    log = tmp_path / "trials.jsonl"
    settings = {"tune": "search", "search_trials": 0, "search_log": log, "cache_dir": tmp_path}
    with dw.Runtime("cuda", providers=["cudnn"], **settings) as runtime:
        dw.conv2d(*(each.astype("float16") for each in given), activation="gelu", runtime=runtime)
    trials = map(json.loads, log.read_text().splitlines())
    fused = [each for each in trials if each["problem"].endswith("bias gelu")]
    frames = re.findall(r"a stack of (\d+) bytes", str(fused))
    assert frames and min(map(int, frames)) > 1024
    assert any(each["status"] == "ok" for each in fused)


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
