"""A race's verdict, from times that are given."""

from collections import Counter
from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest

from dnnwrap.tuning.timing import benchmark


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
