"""Arena offsets and length rules, which both backends rest on."""

from itertools import combinations, pairwise

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering.memory_plan import Lifetime, lay_out
from dnnwrap.ops.conv import Conv
from tests.chains import chain


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_live_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    blocks = [
        Lifetime(int(rng.integers(1, 5000)), *sorted(rng.integers(0, 8, 2)), rng.random() < 0.3)
        for _ in range(12)
    ]
    offsets, total = lay_out(blocks)
    placed = list(zip(blocks, offsets, strict=True))
    assert all(offset % 256 == 0 and offset + block.nbytes <= total for block, offset in placed)
    for (a, a_at), (b, b_at) in combinations(placed, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a_at + a.nbytes <= b_at or b_at + b.nbytes <= a_at


def test_a_long_chain_needs_room_for_only_two_tensors():
    with dw.Runtime("cpu", workspace_limit=0, tune="heuristic") as runtime:
        block = dw.Sequential(*(dw.Linear(64, 64, bias=False) for _ in range(7)), runtime=runtime)
        block.load_state_dict({f"{i}.weight": 2 * np.eye(64) for i in range(7)})
        assert (block(np.ones((100, 64), np.float32)) == 128).all()
        assert runtime.stats().arena_bytes == 2 * 100 * 64 * 4


def test_joined_steps_never_take_more_arena_than_they_would_apart(toy):
    """Joined, the second and third layers would hold 64 + 64 values a row, and apart 64 + 8."""

    def fused(problem, workspace_limit):
        return [chain(problem)] if [type(task.op) for task in problem] == [Conv] * 2 else []

    def only_through_the_waist(problem, workspace_limit):
        return fused(problem, workspace_limit) if problem[0].shape.channels == 64 else []

    toy.candidates = only_through_the_waist
    toy.lookup = lambda _, problem, engine, limit: next(iter(fused(problem, limit)), None)
    widths = [8, 64, 8, 64, 8]
    with dw.Runtime("cpu", tune="heuristic", workspace_limit=256, arena_limit=20_000) as runtime:
        layers = (dw.Linear(*pair, bias=False) for pair in pairwise(widths))
        block = dw.Sequential(*layers, runtime=runtime)
        weights = [np.ones(pair[::-1]) for pair in pairwise(widths)]
        block.load_state_dict({f"{i}.weight": each for i, each in enumerate(weights)})
        assert (block(np.ones((64, 8), np.float32)) == 8 * 64 * 8 * 64).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_length_rule_counts_the_windows_that_fit(seed):
    rng = np.random.default_rng(seed)
    first = length = int(rng.integers(400, 500))
    rule = LengthRule()
    for _ in range(3):
        size, stride, dilation, before, after = (int(n) for n in rng.integers(1, 4, 5))
        rule = rule.then(LengthRule.of(Window(size, stride, dilation, before - 1, after - 1)))
        length = len(range(0, length + before + after - 2 - (size - 1) * dilation, stride))
        assert rule(first) == length
