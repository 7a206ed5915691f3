"""A one-channel convolution inside what follows it, at odd sizes and with random knobs."""

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.reference import assert_close, f64, normal, weight_and_bias
from tests.stacks import INPUTS, Stack, conv

FRAMES, SAMPLES = INPUTS[0], INPUTS[3]


def stem(channels, padding=None, activation="relu"):
    return conv("stem", channels, [3, 3], [2, 2], padding, activation=activation)


def wave(channels, **more):
    return conv("stem", channels, [10], [5], **more)


def norm(kind, **more):
    return {"type": kind, "name": "after", "activation": "gelu", **more}


BOTH, CAUSAL = [[1, 1], [1, 1]], [[2, 1], [2, 0]]
CASES = [
    ("stem_depthwise", FRAMES, [stem(64, BOTH), conv("b", 64, [3, 3], [2, 2], BOTH, groups=64)]),
    (
        "stem_depthwise",
        FRAMES,
        [stem(24, CAUSAL), conv("b", 24, [3, 3], [2, 2], CAUSAL, groups=24)],
    ),
    (
        "stem_depthwise",
        FRAMES,
        [stem(6, None, "silu"), conv("b", 6, [5, 2], [1, 3], groups=6, activation="tanh")],
    ),
    (
        "stem_depthwise",
        SAMPLES,
        [wave(200, bias=False), conv("b", 200, [4], [3], [[5, 0]], dilation=[2], groups=200)],
    ),
    ("stem_gemm", FRAMES, [stem(128), conv("b", 64, [3, 3], [2, 2], activation="relu")]),
    ("stem_gemm", FRAMES, [stem(256, BOTH, "gelu"), conv("b", 32, [2, 2], [3, 4], CAUSAL)]),
    ("stem_gemm", SAMPLES, [wave(384, activation="tanh"), conv("b", 96, [2], [2], dilation=[2])]),
    (
        "stem_separable",
        FRAMES,
        [
            stem(128, BOTH),
            conv("b", 128, [3, 3], [2, 2], BOTH, groups=128),
            conv("c", 96, [1, 1], [1, 1], activation="relu"),
        ],
    ),
    (
        "stem_separable",
        FRAMES,
        [
            stem(64, None, "gelu"),
            conv("b", 64, [2, 3], [1, 2], groups=64, bias=False, activation="sigmoid"),
            conv("c", 288, [1, 1], [1, 1], bias=False),
        ],
    ),
    (
        "stem_separable",
        SAMPLES,
        [
            wave(576, bias=False),
            conv("b", 576, [4], [3], [[5, 0]], dilation=[2], groups=576, activation="gelu"),
            conv("c", 32, [1], [1], activation="tanh"),
        ],
    ),
    ("stem_norm", SAMPLES, [wave(128, bias=False), norm("group_norm", num_groups=128)]),
    ("stem_norm", FRAMES, [stem(96, BOTH, None), norm("group_norm", num_groups=4)]),
    ("stem_norm", SAMPLES, [wave(192), norm("layer_norm")]),
    ("stem_norm", FRAMES, [stem(32, CAUSAL, None), norm("layer_norm", activation=None)]),
]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_a_fused_stem_gives_each_item_what_it_gets_alone(forced, tmp_path, case, dtype):
    (family, source, layers), rng = CASES[case], np.random.default_rng(case)
    stack = Stack(source, layers, dtype, tmp_path, rng)
    lengths = [61, 0, 1, 23, 8] if source is FRAMES else [523, 0, 9, 170, 64]
    with forced.runtime(family, rng if dtype == "bfloat16" else None) as runtime:
        model = stack.load(runtime)
        stack.check_every_way_in(model, lengths)
        engines = [step.engine for step in dw.explain(model, 1, lengths[0]).steps]
    assert sum(engine.startswith(family) for engine in engines) == 1


@pytest.mark.parametrize(("family", "groups"), [("stem_gemm", 1), ("stem_depthwise", 128)])
def test_a_chain_of_layers_keeps_its_padding_and_its_nan(forced, family, groups):
    rng = np.random.default_rng(0)
    first, second = (
        weight_and_bias(rng, (128, 1, 3, 3)),
        weight_and_bias(rng, (128, 128 // groups, 3, 3)),
    )
    x = normal(rng, (3, 1, 19, 14), "float16")
    with forced.runtime(family) as runtime:
        shared = {"activation": "relu", "dtype": "float16", "runtime": runtime}
        block = dw.Sequential(
            dw.Conv2d(1, 128, 3, 2, **shared), dw.Conv2d(128, 128, 3, 2, 1, groups=groups, **shared)
        )
        names = ("0.weight", "0.bias", "1.weight", "1.bias")
        block.load_state_dict(dict(zip(names, (*first, *second), strict=True)))
        x[1, 0, 9, 0] = np.nan
        y = f64(block(x))
    assert forced.engines
    between = reference.conv2d(x, *first, (2, 2), activation="relu")
    expected = reference.conv2d(between, *second, (2, 2), BOTH, (1, 1), groups, "relu")
    assert (np.isnan(y) == np.isnan(expected)).all()
    assert_close(np.nan_to_num(y), np.nan_to_num(expected), "float16")


@pytest.mark.parametrize("warpgroups", [1, 2])
def test_a_separable_block_takes_many_tiles(forced, gpu, tmp_path, warpgroups):
    rng = np.random.default_rng(0)
    layers = [wave(192), conv("b", 192, [3], [1], [[1, 1]], groups=192), conv("c", 64, [1], [1])]
    stack = Stack(SAMPLES, layers, "float16", tmp_path, rng)
    knobs = {"channels": 64, "warpgroups": warpgroups, "stages": 2}
    with forced.runtime("stem_separable", rng, knobs) as runtime:
        item = stack.item(5 * 128 * 3 * gpu.multiprocessors + 131)
        stack.check(stack.by_time(stack.load(runtime)([item])[0]), item)
    assert forced.engines


def test_fusing_needs_no_more_arena_than_the_steps_apart(forced, tmp_path):
    layers = [conv("stem", 64, [10], [32]), conv("b", 64, [8], [8], groups=64)]
    layers += [conv("c", 1024, [1], [1]), conv("d", 32, [1], [1])]
    stack = Stack(SAMPLES, layers, "float16", tmp_path, np.random.default_rng(0))
    item = stack.item(40_000)
    with forced.runtime("stem_separable", arena_limit="160KiB") as runtime:
        stack.check(stack.by_time(stack.load(runtime)([item])[0]), item)


def test_a_group_norm_finds_the_little_that_a_filter_passes(forced):
    """A difference of samples removes a large offset, and the statistics must cancel it too."""
    rng = np.random.default_rng(0)
    x = (1000 + rng.integers(-1, 2, (2, 1, 9000)) / 2).astype(np.float16)
    weight = np.float32([[[1, -1]]]) * np.arange(1, 33, dtype=np.float32)[:, None, None]
    with forced.runtime("stem_norm") as runtime:
        shared = {"dtype": "float16", "runtime": runtime}
        block = dw.Sequential(
            dw.Conv1d(1, 32, 2, bias=False, **shared), dw.GroupNorm(32, 32, affine=False, **shared)
        )
        block.load_state_dict({"0.weight": weight})
        y = block(x)
    assert forced.engines
    expected = reference.group_norm(reference.conv1d(x, weight)[..., None], 32, [1] * 32, [0] * 32)
    assert_close(y, expected[..., 0], "float16")
