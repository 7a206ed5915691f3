"""The check that a search makes of each candidate, on every form of problem that is fused."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import MemoryFormat, Shape
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering.protocols import Rejected
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import Copy, FillHalo, Pack, Unpack
from dnnwrap.ops.norms import GroupNorm, LayerNorm
from dnnwrap.tuning.benchmark_inputs import BenchmarkInputs, specified_rows
from dnnwrap.tuning.check import Check
from tests.chains import chain

RELU = Epilogue(bias=True, activation="relu")
HALVING = Window(3, 2, 1, 1, 1)
X, MIDDLE = Shape(1, 40, 9, 2), Shape(1, 20, 5, 16)
FIRST, SECOND = Conv(2, 16, HALVING, HALVING), Conv(16, 16, HALVING, HALVING, groups=16)
RULE = LengthRule(1, 2)


def forms(dtype):
    bare, packed = Task(FIRST, X, dtype, RELU), Task(FIRST, X, dtype, RELU, alignment=4)
    second = Task(SECOND, MIDDLE, dtype, RELU, alignment=2)
    norm = Task(GroupNorm(16, 16, 1e-5), MIDDLE, dtype, Epilogue(activation="gelu"))
    return {
        "conv": (replace(bare, shape=X._replace(batch=2), epilogue=Epilogue(True, True, "relu")),),
        "conv unpack": (
            replace(packed, alignment=2),
            Task(Unpack(positions=True), MIDDLE, dtype, alignment=1),
        ),
        "pack conv": (Task(Pack(normalize=True), X, dtype, alignment=4, rule=LengthRule()), packed),
        "move conv": (Task(Copy(dtype, source=MemoryFormat.PLANAR), X, FLOAT32), bare),
        "conv move": (bare, Task(Copy(dtype, target=MemoryFormat.PLANAR), MIDDLE, dtype)),
        "conv conv": (packed, second),
        "conv gap conv": (packed, Task(FillHalo(), MIDDLE, dtype, alignment=2, rule=RULE), second),
        "conv group norm": (bare, norm),
        "conv packed group norm": (packed, replace(norm, rule=RULE, alignment=2)),
        "conv layer norm": (packed, Task(LayerNorm(16, 1e-5), MIDDLE, dtype)),
    }


FORMS = forms(FLOAT32)


def verdicts(problem, *candidates, allow_tf32=False):
    """Why each is rejected, or None. They share a check, as in a search."""
    backend, found = CpuBackend(), []
    with ExitStack() as owner:
        trial = BenchmarkInputs(backend, owner, problem, 16)
        check = Check(backend, trial, 16, allow_tf32)
        for candidate in candidates:
            operation = candidate.build(owner)
            try:
                check.vet(operation, operation.bind(trial.tensors, trial.workspace_slot), 16)
                found.append(None)
            except Rejected as rejection:
                found.append(str(rejection))
    return found


def after(change):
    return lambda tensors, run: (run(), change(tensors.y))


def scaled(factor):
    return after(lambda y: np.copyto(y, (y * factor).astype(y.dtype)))


def skips_a_value(tensors, run):
    before = tensors.y[0, 1, 1, 1].copy()
    run()
    tensors.y[0, 1, 1, 1] = before


def loses_nan(tensors, run):
    x = tensors.of(0, "x")
    saved = x.copy()
    x[np.isnan(saved)] = 0
    run()
    x[...] = saved


def trusts_its_workspace(tensors, run):
    run()
    tensors.y[...] += tensors.workspace[0].astype(tensors.y.dtype)
    tensors.workspace[...] = 0


def spoils_its_inputs(tensors, run):
    run()
    tensors.of(0, "x")[...] = 0
    for index, places in enumerate(tensors.places):
        if "weight" in places:
            tensors.of(index, "weight")[...] = 0


def flickers():
    calls = []

    def flip(y):
        calls.append(None)
        y.view(f"u{y.itemsize}")[0, 0, 0, 0] ^= len(calls) % 2

    return after(flip)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_right_chain_passes_and_each_fault_is_named(form, dtype):
    problem = forms(dtype)[form]
    faults = [
        (None, None),
        (scaled(1.1), "its error is over"),
        (skips_a_value, "unwritten"),
        (loses_nan, "loses or spreads NaN"),
        (flickers(), "different bits"),
        (trusts_its_workspace, "error is over"),
        (spoils_its_inputs, "different bits"),
        (None, None),
    ]
    found = verdicts(problem, *(chain(problem, fault=fault) for fault, _ in faults))
    for verdict, (_, words) in zip(found, faults, strict=True):
        assert verdict is None if words is None else words in verdict


def test_a_nan_that_spreads_is_seen():
    problem = FORMS["conv conv"]
    spreads = after(lambda y: np.isnan(y).any() and y.fill(np.nan))
    assert verdicts(problem, chain(problem, fault=spreads)) == ["it loses or spreads NaN"]


def test_a_chain_that_forgets_the_gap_is_wrong():
    problem = FORMS["conv gap conv"]
    assert "error is over" in verdicts(problem, chain(problem, skip=1))[0]


@pytest.mark.parametrize(
    ("form", "first", "second"),
    [
        ("conv layer norm", (1, "scale"), (1, "shift")),
        ("pack conv", (0, "mean"), (0, "scale")),
        ("conv conv", (0, "bias"), (1, "bias")),
    ],
)
def test_taking_one_operand_for_another_of_its_size_is_wrong(form, first, second):
    def confuses(tensors, run):
        wrong, right = (tensors.places[index][role].slot for index, role in (first, second))
        tensors.addresses[wrong] = tensors.addresses[right]
        run()

    assert "error is over" in verdicts(FORMS[form], chain(FORMS[form], fault=confuses))[0]


def test_rows_past_the_item_are_free_and_its_last_row_is_not():
    # The item leaves one of the 20 rows as a gap.
    problem = FORMS["conv packed group norm"]
    past, last = (after(lambda y, row=row: y[:, row:].fill(np.nan)) for row in (19, 18))
    free, bound = verdicts(problem, chain(problem, fault=past), chain(problem, fault=last))
    assert free is None
    assert "unwritten" in bound


def test_rows_that_read_past_the_filled_gap_are_not_compared():
    # 21 rows hold 10 units: the item has 19, and row 20 is not filled. Output 18 reads 16 to 20.
    x = Shape(1, 21, 1, 4)
    first = Task(Conv(4, 4), x, FLOAT32, alignment=2)
    second = Task(Conv(4, 4, Window(5, 1, 1, 2, 2)), x, FLOAT32, alignment=2)
    problem = (first, Task(FillHalo(), x, FLOAT32, alignment=2, rule=LengthRule()), second)
    assert specified_rows(problem) == 18
    assert verdicts(problem, chain(problem)) == [None]


def test_nothing_passes_where_nothing_can_be_compared():
    x = Shape(1, 1, 1, 4)
    norm = Task(GroupNorm(4, 1, 1e-5), x, FLOAT32, alignment=1, rule=LengthRule())
    problem = (Task(Conv(4, 4), x, FLOAT32, alignment=1), norm)
    assert "too small" in verdicts(problem, chain(problem))[0]


@pytest.mark.parametrize("at", [0, -1])
def test_one_wrong_value_at_either_end_of_a_large_result_is_seen(at):
    problem = (Task(Conv(2, 64), Shape(2, 100, 50, 2), BFLOAT16),)
    wrong = after(lambda y: np.add.at(y.reshape(-1), at, 3))
    right, one_off = verdicts(problem, chain(problem), chain(problem, fault=wrong))
    assert right is None
    assert "an output's error" in one_off


def test_a_wrong_band_in_the_middle_of_a_large_result_is_seen():
    problem = (Task(Conv(2, 64), Shape(2, 100, 50, 2), FLOAT32),)
    assert verdicts(problem, chain(problem, fault=after(lambda y: y[1, 10:18].fill(0))))[0]


def test_integers_must_be_exact():
    problem = (Task(FIRST, X, INT8, Epilogue(bias=True)),)
    one_off = after(lambda y: np.add.at(y.reshape(-1), 700, 1))
    in_floats = after(lambda y: np.copyto(y, y.astype(np.float32).astype(np.int32)))
    found = verdicts(problem, *(chain(problem, fault=each) for each in (None, one_off, in_floats)))
    assert found == [None, *["its integers are not exact"] * 2]


def test_less_precision_passes_only_on_request():
    [single], [half] = FORMS["conv"], forms(FLOAT16)["conv"]
    tf32 = chain((single,), fault=scaled(1.0005))
    assert verdicts((single,), tf32)[0]
    assert verdicts((single,), tf32, allow_tf32=True) == [None]
    for may_sum_in_float16 in (False, True):  # of 576 terms, which allows 24 * 2**-11
        conv = Conv(64, 16, HALVING, HALVING, may_sum_in_float16=may_sum_in_float16)
        problem = (replace(half, shape=X._replace(channels=64), op=conv),)
        [verdict] = verdicts(problem, chain(problem, fault=scaled(1.006)))
        assert (verdict is None) == may_sum_in_float16


def test_an_operations_own_check_counts_and_may_overwrite_x():
    problem = FORMS["conv"]

    def refuses(*_):
        raise Rejected("not for me")

    def overwrites(places, _, addresses):
        for role in ("x", "weight"):
            CpuBackend().write(addresses[places[0][role].slot], np.zeros(8, np.float32))

    candidates = (chain(problem, verify=each) for each in (refuses, overwrites, None))
    assert verdicts(problem, *candidates) == ["not for me", None, None]
