"""The kernel that averages, which reads the segment table where items end in part of a window."""

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.stacks import INPUTS, Stack, conv


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_packed_items(gpu, tmp_path, count_include_pad):
    pool = {"type": "avg_pool2d", "kernel_size": [4, 3], "stride": [3, 2], "ceil_mode": True}
    pool |= {"padding": [[2, 1], [1, 1]], "count_include_pad": count_include_pad}
    layers = [pool | {"activation": "mish"}, conv("a", 4, [2, 1], [2, 1])]
    stack = Stack(INPUTS[0], layers, "float32", tmp_path, np.random.default_rng(0))
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic") as runtime:
        stack.check_every_way_in(stack.load(runtime), [20, 0, 4, 5, 6])


def test_a_batch_with_one_divisor(gpu):
    x = reference.normal(np.random.default_rng(0), (2, 8, 7, 6), "float16")
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic") as runtime:
        y = dw.AvgPool2d(3, 2, 1, divisor_override=3, dtype="float16", runtime=runtime)(x)
    reference.assert_close(y, 3 * reference.avg_pool2d(x, (3, 3), (2, 2), [(1, 1)] * 2), "float16")
