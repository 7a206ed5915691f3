"""A depthwise convolution inside the pointwise one after it, at odd sizes and with random knobs."""

import numpy as np
import pytest

import dnnwrap as dw
from tests.stacks import Stack, conv

BOTH, CAUSAL = [[1, 1], [1, 1]], [[2, 1], [2, 1]]


def frames(columns):
    return {"axes": ["time", "freq"], "freq": columns}, (None, columns)


def vectors(channels):
    return {"axes": ["time", "channels"], "channels": channels}, (None, channels)


def widen(channels):
    return conv("a", channels, [1, 1], [1, 1], activation="sigmoid")


def depthwise(channels, *geometry, **more):
    return conv("b", channels, *geometry, groups=channels, **more)


def pointwise(channels, rank=2, **more):
    return conv("c", channels, [1] * rank, [1] * rank, **more)


CASES = [
    (frames(20), [widen(128), depthwise(128, [3, 3], [2, 2], BOTH), pointwise(96)]),
    (
        frames(21),
        [
            widen(64),
            depthwise(64, [3, 3], [2, 2], CAUSAL, activation="gelu"),
            pointwise(64, activation="relu"),
            conv("d", 8, [3, 1], [1, 1], BOTH),
        ],
    ),
    (
        frames(7),
        [
            widen(64),
            depthwise(64, [2, 3], [1, 1], [[0, 3], [4, 0]], dilation=[3, 2], bias=False),
            pointwise(288, bias=False),
        ],
    ),
    (frames(150), [widen(64), depthwise(64, [1, 2], [3, 1]), pointwise(32)]),
    (frames(3), [widen(64), depthwise(64, [3, 3], [1, 1]), pointwise(32)]),
    (vectors(192), [depthwise(192, [31], [1], [[15, 15]], activation="silu"), pointwise(160, 1)]),
    (vectors(64), [depthwise(64, [4], [4], [[5, 0]], dilation=[2]), pointwise(32, 1)]),
    (
        vectors(64),
        [
            {
                "type": "residual",
                "layers": [depthwise(64, [5], [1], [[2, 2]]), pointwise(64, 1)],
                "activation": "relu",
            }
        ],
    ),
]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_each_item_gets_what_it_gets_alone(forced, tmp_path, case, dtype):
    (source, layers), rng = CASES[case], np.random.default_rng(case)
    stack = Stack(source, layers, dtype, tmp_path, rng)
    lengths = [37, 0, 1, 23, 8] if stack.rank == 2 else [301, 0, 1, 70, 8]
    with forced.runtime("separable", rng if dtype == "bfloat16" else None) as runtime:
        model = stack.load(runtime)
        stack.check_every_way_in(model, lengths)
        engines = [step.engine for step in dw.explain(model, 1, lengths[0]).steps]
    assert sum(engine.startswith("separable") for engine in engines) == 1


@pytest.mark.parametrize("warpgroups", [1, 2])
def test_a_block_takes_many_tiles_which_start_at_every_column(forced, gpu, tmp_path, warpgroups):
    rng = np.random.default_rng(0)
    layers = [widen(192), depthwise(192, [3, 3], [2, 2], BOTH), pointwise(64)]
    stack = Stack(frames(13), layers, "float16", tmp_path, rng)
    knobs = {"channels": 64, "warpgroups": warpgroups, "stages": 2}
    with forced.runtime("separable", rng, knobs) as runtime:
        item = stack.item(2 * 128 * max(3 * gpu.multiprocessors, 8) // 7 + 5)
        stack.check(stack.by_time(stack.load(runtime)([item])[0]), item)
    assert forced.engines


def test_nan_reaches_only_the_windows_that_hold_it(forced, tmp_path):
    """In memory, the last column lies where the next row's padding would."""
    layers = [widen(64), depthwise(64, [3, 3], [2, 2], BOTH), pointwise(32, activation="relu")]
    stack = Stack(frames(8), layers, "float16", tmp_path, np.random.default_rng(0))
    item = stack.item(12)
    item[5, 7] = np.nan
    with forced.runtime("separable") as runtime:
        [y] = stack.load(runtime)([item])
    assert forced.engines
    expected = np.zeros((32, 6, 4), bool)
    expected[:, 2:4, 3] = True
    assert (np.isnan(y) == expected).all()


def test_only_the_join_that_would_leave_a_hole_in_the_arena_is_given_up(forced, tmp_path):
    layers = [depthwise(256, [3], [1], [[1, 1]]), pointwise(256, 1)]
    layers += [conv("d", 64, [1], [1]), conv("e", 256, [1], [1])]
    layers += [conv("f", 256, [3], [2], [[1, 1]], groups=256), conv("g", 64, [1], [1])]
    stack = Stack(vectors(256), layers, "float16", tmp_path, np.random.default_rng(0))
    item = stack.item(300)
    with forced.runtime("separable", arena_limit="70KiB") as runtime:
        model = stack.load(runtime)
        stack.check(stack.by_time(model([item])[0]), item)
        steps = dw.explain(model, 1, 40).steps
    assert [step.layer[0] for step in steps if step.engine.startswith("separable")] == ["f"]
