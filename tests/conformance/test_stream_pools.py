"""Pools of streams, under random schedules. Each stream must equal its whole input."""

import asyncio
import copy
import gc
import os
import pickle
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml

import dnnwrap as dw
from dnnwrap.base.arrays import HOST
from dnnwrap.execution.plan import BoundPlan
from tests.conformance.test_lengths import least_arena
from tests.networks import NARROW, Network, RandomNetwork
from tests.pools import check_pool, check_random_network, check_steady_ticks
from tests.reference import assert_close, f64, normal


@pytest.mark.parametrize("seed", range(30))
def test_random_networks(device, tmp_path, seed):
    network = RandomNetwork(seed, tmp_path, False, "float16" if seed % 5 == 4 else "float32")
    limit = "1GiB"
    if seed % 3 == 2:  # so that pushes are cut, and their streams spread over micro-batches
        needed = least_arena(device, lambda runtime: network.load(runtime)([network.item(150)]))
        limit = (2 + seed % 4 * 3) * dw.Runtime(arena_limit=needed).settings.arena_limit
    with dw.Runtime(device, tune="heuristic", arena_limit=limit) as runtime:
        check_random_network(network, network.load(runtime))


SHIPPED = {
    "wenet-conv2d4": {"width": 8},
    "nemo-dw-striding-causal": {},
    "conformer-conv-causal": {"width": 16},
    "conformer-conv": {"width": 16},
    **{name: NARROW[name] for name in ("mimi-decoder", "mimi-encoder", "hifigan", "zipformer")},
}


def shipped(name, runtime):
    return dw.load(name, "random", runtime=runtime, params=SHIPPED[name])


def check_against_whole(model, lengths, sizes):
    rng, source = np.random.default_rng(0), model.interface.source

    def item(length):
        shape = (length, source.columns or source.channels)[: len(source.axes) - 1]
        return normal(rng, shape, scale=0.2)

    def check(parts, x):
        assert_close(np.concatenate(parts), f64(model([x])[0]))

    check_pool(model, [*map(item, lengths)], sizes, rng, check)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_models(runtime, name):
    scale = 300 if name == "mimi-encoder" else 1
    lengths, sizes = np.array([70, 33, 0, 3, 41]) * scale, np.array([0, 1, 4, 4, 9]) * scale
    check_against_whole(shipped(name, runtime), lengths, sizes)


@pytest.mark.parametrize(
    ("name", "rate"),
    [("wenet-conv2d4", 16000), ("zipformer", 16000), ("hifigan", 16000), ("zipformer", 8000)],
)
def test_from_audio(runtime, name, rate):
    model = shipped(name, runtime).from_audio(rate)
    check_against_whole(model, [9000, 100, 4321, 2600], [0, 1, 160, 640, 1000])


def deep_stack(folder):
    """Causal and dilated, with a receptive field of 85 frames."""
    layers, x = [], "input"
    for n, dilation in enumerate((1, 3, 9, 27, 2)):
        window = {"kernel_size": [3], "dilation": [dilation], "padding": [[2 * dilation, 0]]}
        conv = {"type": "conv1d", "name": f"conv{n}", "out_channels": 8, "activation": "tanh"}
        layers += [
            conv | window | {"input": x, "output": f"y{n}"},
            {"type": "add", "inputs": [x, f"y{n}"], "output": (x := f"x{n}")},
        ]
    return Network(layers, [x], 8, "float32", folder, np.random.default_rng(0))


def test_a_deep_stack_computes_only_the_new_rows(tmp_path):
    with dw.Runtime("cpu", tune="heuristic") as runtime:
        network = deep_stack(tmp_path)
        pool = network.load(runtime).stream_pool(4)
        ids = [pool.open() for _ in range(4)]
        for _ in range(15):
            pool.push(ids, np.stack([network.item(8)] * 4))
        [(_, plan)] = runtime.executor().plans._plans.items()
        tasks = [task for item in plan.items for task in item.problem if task.op.convolves]
        assert [task.y.shape.rows for task in tasks] == [4 * 8] * 5


def test_a_chunk_longer_than_a_round(runtime, tmp_path):
    network = deep_stack(tmp_path)
    pool, x = network.load(runtime).stream_pool(2), np.stack([network.item(700)] * 2)
    y, counts = pool.push([pool.open(), pool.open()], x, [700, 300])
    assert counts == [700, 300]
    network.check({"x4": y[0]}, x[0])
    network.check({"x4": y[1, :300]}, x[1, :300])
    assert not y[1, 300:].any()


@pytest.fixture(params=["wenet-conv2d4", "conformer-conv"])
def model(request, runtime):
    """One that keeps its input's frames, and one that keeps rows of its layers."""
    return shipped(request.param, runtime)


def frames(model, *shape, seed=0):
    return normal(np.random.default_rng(seed), (*shape, model.interface.bins))


def test_a_refused_push_changes_no_stream(model):
    pool, x = model.stream_pool(3), frames(model, 2, 60)
    a, b, gone = pool.open(), pool.open(), pool.open()
    pool.close(gone)
    first, _ = pool.push([a, b], x[:, :30])
    for message, arguments in {
        "no stream of this pool has had the id 99": ([a, 99], x),
        "has had the id -1": ([-1, a], x),
        f"stream {gone} was flushed or closed": ([a, gone], x),
        f"stream {a} is given twice": ([a, a], x),
        "ids must be integers": ([a, 1.0], x),
        "ids must be a list or an array": (a, x),
        "1 ids for a batch of 2": ([a], x),
        "must be (80|16)": ([a, b], x[..., 1:]),
        r"lengths\[1\] is 61": ([a, b], x, [3, 61]),
        "a chunk for each of the 2 ids": ([a, b], [x[0]]),
        "chunk at index 1": ([a, b], [x[0], x[1, :, 1:]]),
    }.items():
        with pytest.raises(dw.InputError, match=message):
            pool.push(*arguments)
    second, counts = pool.push(np.array([a, b]), x[:, 30:])
    assert counts.tolist() == [second.shape[1]] * 2
    rest = np.stack([pool.flush(a), pool.flush(b)])
    assert_close(np.concatenate([first, second, rest], 1), f64(model(x)))
    for end in (pool.flush, pool.close):
        with pytest.raises(dw.InputError, match="flushed or closed"):
            end(a)


def test_steady_ticks_in_any_order(model):
    library = np if model.runtime.executor().device == HOST else pytest.importorskip("cupy")
    check_steady_ticks(model, model, frames(model, 3, 24 * 8), 8, library.asarray)


def test_steady_ticks_notice_whatever_comes_between_them(model):
    pool, x = model.stream_pool(2), frames(model, 2, 400)
    ids, parts, done = [pool.open(), pool.open()], [[], []], [0, 0]

    def push(numbers, count, lengths=None):
        chunks = np.stack([x[n, done[n] :][:count] for n in numbers])
        y, counts = pool.push([ids[n] for n in numbers], chunks, lengths)
        for n, own, rows, added in zip(numbers, y, counts, lengths or [count] * 2, strict=False):
            parts[n].append(own[:rows])
            done[n] += added
        counts.clear()  # it is the caller's

    def refused():
        for wrong in ((ids, x[:, :8, 1:]), (ids, x[0, :8]), ([np.array(ids)] * 2, x[:, :8])):
            with pytest.raises(dw.InputError):
                pool.push(*wrong)

    for between in (
        refused,
        lambda: push([1, 0], 8),
        lambda: push([0, 1], 8, [3, 7]),
        lambda: push([0], 1),
        lambda: pool.push(ids, [x[0, :0], x[1, :0]]),
    ):
        for _ in range(8):
            push([0, 1], 8)
        between()
    for n, own in enumerate(ids):
        found = np.concatenate([*parts[n], pool.flush(own)])
        assert_close(found, f64(model([x[n, : done[n]]])[0]))
    with pytest.raises(dw.InputError, match="flushed or closed"):
        push([0, 1], 8)


def test_a_flush_that_is_interrupted_can_be_made_again(runtime, monkeypatch):
    model = shipped("conformer-conv", runtime)
    stream, x, run = model.stream(), frames(model, 43), BoundPlan.run
    first = stream.push(x)

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BoundPlan, "run", interrupted)
        stream.flush()
    assert_close(np.concatenate([first, stream.flush()]), f64(model([x])[0]))


def test_a_pool_cannot_be_copied(model):
    for way in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(dw.InputError, match="cannot be pickled or copied"):
            way(model.stream_pool(2))


def test_the_next_call_frees_a_dead_pools_state_and_a_dead_models_plans(device):
    with dw.Runtime(device, tune="heuristic") as runtime, ExitStack() as owner:
        other, model = shipped("wenet-conv2d4", runtime), shipped("conformer-conv", runtime)
        other(x := frames(other, 1, 20))
        gc.disable()
        owner.callback(gc.enable)
        pool, states = model.stream_pool(2000), runtime.executor().plans.states
        pool.push([pool.open()], frames(model, 1, 20))
        assert (len(states._blocks), runtime.stats().plans) == (1, 2)
        del pool, model
        other(x)
        assert (len(states._blocks), runtime.stats().plans) == (0, 1)


def test_a_bad_sample_is_blamed_on_its_item(runtime):
    pool = shipped("wenet-conv2d4", runtime).from_audio().stream_pool(3)
    ids, x = [pool.open() for _ in range(3)], np.zeros((3, 100), np.float32)
    x[1, 60] = np.nan
    for lengths in (None, [0, 61, 100]):
        with pytest.raises(dw.InputError, match=r"item at index 1: .* NaN"):
            pool.push(ids, x, lengths)
    assert pool.push(ids, x, [100, 60, 100])[1] == [0, 0, 0]


def test_a_full_pool_refuses_and_no_id_comes_twice(model):
    pool, seen = model.stream_pool(2), []
    for _ in range(5):
        seen += [pool.open(), pool.open()]
        with pytest.raises(dw.LimitError, match="all 2 streams"):
            pool.open()
        pool.close(seen[-1])
        assert not len(pool.flush(seen[-2]))
    assert len(set(seen)) == 10
    assert pool.push([], []) == []
    assert pool.push([], frames(model, 0, 9))[1] == []
    for capacity in (0, 2.0, 2**21):
        with pytest.raises(dw.InputError, match="capacity"):
            model.stream_pool(capacity)


def test_nan_reaches_neither_a_neighbour_nor_the_next_in_its_slot(model):
    pool, x = model.stream_pool(3), frames(model, 3, 48)
    ids, x[1] = [pool.open() for _ in range(3)], np.nan
    parts = [pool.push(ids, each)[0] for each in np.split(x, 4, 1)]
    assert_close(np.concatenate([*(y[2] for y in parts), pool.flush(ids[2])]), f64(model(x)[2]))
    pool.close(ids[1])
    later = pool.open()
    found = np.concatenate([*pool.push([later], [x[0]]), pool.flush(later)])
    assert_close(found, f64(model(x)[0]))


@pytest.mark.parametrize("is_pool_first", [False, True])
def test_after_a_warmup_no_tick_plans_or_allocates(device, is_pool_first):
    with dw.Runtime(device, tune="heuristic") as runtime:
        for model in (shipped(name, runtime) for name in ("wenet-conv2d4", "conformer-conv")):
            pool = model.stream_pool(4) if is_pool_first else None
            model.warmup(4, 9)
            pool, before = pool or model.stream_pool(4), runtime.stats()
            rng, x, ids = np.random.default_rng(0), frames(model, 4, 9), []
            for _ in range(150):
                if len(ids) < 4 and rng.random() < 0.5:
                    ids.append(pool.open())
                pool.push(ids, x[: len(ids)], rng.choice([0, 1, 9, 9], len(ids)))
                if ids and rng.random() < 0.1:
                    pool.flush(ids.pop(0))
            after = runtime.stats()
            assert (after.plan_misses, after.arena_bytes) == (
                before.plan_misses,
                before.arena_bytes,
            )


@pytest.mark.parametrize("length", [4, 7, 11, 15])
def test_a_warmup_and_an_audit_cover_a_push_in_every_phase(length):
    with dw.Runtime("cpu", tune="heuristic") as runtime:
        model = shipped("wenet-conv2d4", runtime)
        model.warmup(32, length)
        pool, misses = model.stream_pool(32), runtime.stats().plan_misses
        for first in range(7, 12):
            ids = [pool.open() for _ in range(32)]
            for count in (first, length, length):
                pool.push(ids, frames(model, 32, count))
            for each in ids:
                pool.flush(each)
        audited = dw.audit(model, 1, max(length, 7), streams=32, profile="cpu").streams
        assert runtime.stats().plan_misses == misses
        assert runtime.stats().arena_bytes <= audited.arena_bytes


def test_threads_push_their_own_streams_of_one_pool(model):
    pool, items = model.stream_pool(6), frames(model, 12, 90)

    def streamed(x):
        own = pool.open()
        parts = [pool.push([own], [chunk])[0] for chunk in np.array_split(x, 13)]
        return np.concatenate([*parts, pool.flush(own)])

    with ThreadPoolExecutor(6) as threads:
        assert_close(np.stack([*threads.map(streamed, items)]), f64(model(items)))


def test_two_threads_on_one_stream_push_one_after_the_other(model):
    stream, chunk, start = model.stream(), frames(model, 8), threading.Barrier(2)

    def pushed(_):
        start.wait()
        return [stream.push(chunk) for _ in range(20)]

    with ThreadPoolExecutor(2) as threads:
        parts = [y for some in threads.map(pushed, range(2)) for y in some]
    found, whole = np.concatenate([*parts, stream.flush()]), model([np.tile(chunk, (40, 1))])[0]
    assert_close(np.sort(found, 0), f64(np.sort(whole, 0)))  # in whichever order they came


def test_each_stream_has_its_own_positions(runtime, tmp_path):
    conv = {"type": "conv1d", "name": "conv", "out_channels": 4, "kernel_size": 9, "padding": 4}
    layers = [conv, {"type": "positions", "name": "table", "count": 50}]
    file = {"format": 1, "input": {"axes": ["time", "channels"], "channels": 3}, "layers": layers}
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(file))
    model = dw.load(tmp_path / "m.yaml", "random", runtime=runtime)
    check_against_whole(model, [50, 31, 44], [0, 2, 2, 7])
    pool = model.stream_pool(1)
    pool.push([own := pool.open()], frames(model, 1, 45))
    with pytest.raises(dw.InputError, match="at most 50"):
        pool.push([own], frames(model, 1, 6))


@pytest.mark.parametrize(
    ("name", "frames"), [("conformer-conv", 7), ("conformer-conv-causal", 0), ("wenet-conv2d4", 3)]
)
def test_explain_gives_the_lookahead(name, frames):
    """WeNet's output j stands for the frames 4j to 4j + 3, and reads up to 4j + 6."""
    with dw.Runtime("cpu", tune="heuristic") as runtime:
        assert dw.explain(shipped(name, runtime), length=16).lookahead == frames


SERVER = Path(__file__).parents[2] / "examples" / "server.py"


def test_the_example_server_outlives_a_client_with_a_bad_chunk(runtime):
    example, model = runpy.run_path(str(SERVER)), shipped("wenet-conv2d4", runtime).from_audio()
    server, wave = example["Server"](model, 2), normal(np.random.default_rng(0), (4000,), scale=0.1)

    async def client(samples):
        return [y async for y in server.results(example["microphone"](samples, 1000))]

    async def both():
        ticking = asyncio.create_task(server.run())
        found = await asyncio.gather(client(wave * np.nan), client(wave), return_exceptions=True)
        ticking.cancel()
        return found

    bad, good = asyncio.run(asyncio.wait_for(both(), 120))
    assert isinstance(bad, dw.InputError)
    assert_close(np.concatenate(good), f64(model([wave])[0]))


def test_the_example_server():
    environment = os.environ | {"PYTHONPATH": str(SERVER.parents[1])}
    done = subprocess.run([sys.executable, SERVER], capture_output=True, text=True, env=environment)
    assert done.stdout.startswith("24 clients got"), done.stderr
