"""Some of cuDNN's kernels read before they wait, so ours trigger only each other early."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.kernels.provider import KernelProvider
from tests import reference
from tests.reference import assert_close, normal, weight_and_bias


def conv_between_copies(runtime, rng):
    """Its residual is laid out by one launch, and its result by another."""
    dtype, activation = "bfloat16", "swoosh_l"
    x, residual = normal(rng, (2, 9, 13, 24), dtype), normal(rng, (2, 16, 5, 3), dtype)
    weight, _ = weight_and_bias(rng, (16, 24, 2, 4), dtype)
    geometry = (2, 3), ((1, 2), (0, 0)), (2, 2), 1
    options = {"layout": "NHWC", "out_layout": "NCHW", "activation": activation, "dtype": dtype}
    layer = dw.Conv2d(24, 16, (2, 4), *geometry, False, **options, runtime=runtime)
    layer.load_state_dict({"weight": weight})
    planar = x.transpose(0, 3, 1, 2)
    expected = reference.conv2d(planar, weight, None, *geometry, activation, residual)
    return lambda: assert_close(layer(x, residual=residual), expected, dtype)


@pytest.mark.parametrize(
    ("is_conv_ours", "expected"), [(True, [True, True, False]), (False, [False, False, False])]
)
def test_a_kernel_triggers_only_one_of_ours(forced, monkeypatch, is_conv_ours, expected):
    triggers, launcher, build = [], driver.launcher, KernelProvider._build

    def watched(function, blocks, threads, arguments, *rest):
        launch = launcher(function, blocks, threads, arguments, *rest)
        first = ctypes.c_bool.from_address(arguments[0])
        return lambda stream: (triggers.append(first.value), launch(stream))

    def built(provider, offer, owner):
        found, is_ours = build(provider, offer, owner), is_conv_ours or "move" in offer.engine
        return found if is_ours else replace(found, bind_overlapped=None)

    monkeypatch.setattr(driver, "launcher", watched)
    monkeypatch.setattr(KernelProvider, "_build", built)
    with forced.runtime("direct") as runtime:
        check = conv_between_copies(runtime, np.random.default_rng(0))
        check()
        triggers.clear()
        check()
    assert triggers == expected
