"""A race's verdict, from times that are given."""

from collections import Counter
from dataclasses import replace
from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest

from dnnwrap.tuning.timing import benchmark
from tests.toy_engines import BEST


@pytest.mark.parametrize(
    ("microseconds", "expected"), [((100, 104, 104), 104), ((100, 2000, 2000), 115)]
)
def test_a_time_is_the_median_unless_other_work_stretched_it(microseconds, expected):
    times = cycle(microseconds)
    backend = SimpleNamespace(time=lambda *_: next(times) / 1e6)
    assert benchmark(backend, [None], [], replayed=False) == [pytest.approx(expected / 1e6)]


def test_one_stretched_time_does_not_put_the_fastest_out_of_the_race():
    fast, slow = chain([2e-3], repeat(1e-4)), repeat(2e-4)
    backend = SimpleNamespace(time=lambda times, _: next(times))
    assert benchmark(backend, [fast, slow], [], replayed=False) == [1e-4, 2e-4]


def test_only_the_four_best_are_timed_to_the_end():
    counts = Counter()

    def time(number, _):
        counts[number] += 1
        return (100 + number) / 1e6

    seconds = benchmark(SimpleNamespace(time=time), range(6), [], replayed=False)
    assert seconds == pytest.approx([n / 1e6 for n in range(100, 106)])
    assert list(map(counts.get, range(6))) == [13, 13, 13, 13, 4, 4]


@pytest.mark.parametrize(
    ("series", "rival_competes", "built", "winner"),
    [("slow", True, 6, BEST), ("slow", False, 7, "toy(a=4,b=3)"), (None, True, 7, BEST)],
)
def test_a_series_is_cut_short_only_where_its_first_six_are_far_behind(
    toy, convolve, series, rival_competes, built, winner
):
    names = [*(f"toy(a=0,b={b})" for b in range(6)), "toy(a=4,b=3)"]  # they cost 6 to 9, and 2

    def candidates(problem, limit):
        own = [toy.lookup(None, problem, name, limit) for name in names]
        rival = [toy.lookup(None, problem, BEST, limit)] if rival_competes else []
        return [replace(each, series=series) for each in own] + rival if own[0] else []

    toy.candidates = candidates
    convolve(0, tune="measure")
    assert set(toy.built) - {BEST} == set(names[:built])
    assert toy.last_run == winner
