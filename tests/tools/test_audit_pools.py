"""An audit's figures for a pool of streams, against a real runtime."""

from dataclasses import astuple
from functools import partial

import pytest

import dnnwrap as dw
from dnnwrap.lowering.segment_table import table_words
from tests.conformance.test_stream_pools import frames, shipped


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("wenet-conv2d4", 5 * 3328 + 8 * table_words(5)),  # 10 frames of 80 floats, and a table
        ("conformer-conv", 5 * 1024),  # 14 rows of 16 floats. A slot is whole blocks of 256 bytes.
    ],
)
def test_an_audit_bounds_a_pool(name, state):
    with dw.Runtime("cpu", tune="heuristic") as runtime:
        model = shipped(name, runtime)
        short, pool = (dw.audit(model, 1, n, streams=5, profile="cpu").streams for n in (4, 9))
        model.stream_pool(5)
        model.warmup(5, 9)
        assert short.state_bytes == pool.state_bytes == state
        assert runtime.stats().arena_bytes <= pool.arena_bytes < pool.total_bytes
    with pytest.raises(dw.InputError, match="cannot stream"):
        dw.audit("ecapa-tdnn", streams=5, profile="cpu")
    with pytest.raises(dw.InputError, match="streams is 2097152, over the limit"):
        dw.audit(name, streams=2**21, profile="cpu")


@pytest.mark.parametrize("chunk", [2, 16])  # the first is shorter than any whole input
def test_an_audits_arena_peak_and_budget_count_its_pool(chunk):
    with dw.Runtime("cpu", tune="heuristic") as runtime:
        model = shipped("wenet-conv2d4", runtime)
        budget = 4 * dw.audit(model, 1, 16, profile="cpu").peak_bytes  # ample for one item
        report = dw.audit(model, 1, chunk, streams=40, budget=budget, profile="cpu")
        total = report.streams.total_bytes
        assert astuple(report.over)[:3] == (40, chunk, total)
        assert not dw.audit(model, 1, chunk, streams=40, budget=total, profile="cpu").over
    with dw.Runtime("cpu", tune="heuristic", arena_size=report.warm_arena_bytes) as runtime:
        model = shipped("wenet-conv2d4", runtime)
        pool = model.stream_pool(40)
        model.warmup(40, chunk)
        pool.push([pool.open() for _ in range(40)], frames(model, 40, chunk))
        assert runtime.stats().arena_allocations == 1
        assert budget < total <= report.peak_bytes


def test_a_pools_state_counts_beside_a_larger_batch():
    audit = partial(dw.audit, "wenet-conv2d4", 64, 16, profile="cpu")
    dense = audit().worst.total_bytes
    report = audit(streams=2, budget=dense)
    assert astuple(report.over)[:3] == (64, 16, dense + report.streams.state_bytes)
