"""Many threads, many runtimes, and forks."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference, sources
from tests.audio import clips
from tests.corpora import assert_as_alone, noises

torch = pytest.importorskip("torch")  # it is collected on machines with no GPU too
THREADS, CALLS, LONGEST, BATCH = 8, 20_000, 400, 4


def test_eight_threads_on_two_streams_make_twenty_thousand_calls():
    """An output frame depends on 7 input frames, so one long reference serves every slice."""
    rng = np.random.default_rng(0)
    state = reference.wenet_checkpoint("wenet-conv2d4", rng)
    x0 = reference.normal(rng, (BATCH, LONGEST, 80), "float16")
    w0 = reference.normal(rng, (32, 80, 3), "float16")
    x, w = torch.tensor(x0).cuda(), torch.tensor(w0).cuda()
    frames = torch.tensor(reference.wenet("wenet-conv2d4", state, x0)).float().cuda()
    convolved = torch.tensor(reference.conv1d(x0.transpose(0, 2, 1), w0)).float().cuda()
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()

    def one_call(rng):
        first, start = rng.integers(BATCH), 4 * rng.integers((LONGEST - 7) // 4)
        length, way = rng.integers(7, LONGEST - start + 1), rng.integers(4)
        given = x[first:, start : start + length]
        expected = frames[first:, start // 4 :][:, : (length - 3) // 4]
        if way == 0:
            return model(given), expected
        if way == 1:
            y, lengths = model(given, [length, *rng.integers(0, length + 1, len(given) - 1)])
            expected = expected.clone()
            for item, valid in zip(expected, lengths, strict=True):
                item[valid:] = 0
            return y, expected
        if way == 2:
            stream, cut = model.stream(), rng.integers(length)
            parts = [stream.push(given[0, :cut]), stream.push(given[0, cut:]), stream.flush()]
            return torch.cat(parts), expected[0]
        y = dw.conv1d(given.mT, w, runtime=runtime)
        return y, convolved[first:, :, start : start + length - 2]

    def work(seed):
        rng, errors = np.random.default_rng(seed), []
        with torch.cuda.stream(streams[seed % 2]):
            for _ in range(CALLS // THREADS):
                found, expected = one_call(rng)
                assert found.shape == expected.shape
                errors.append(torch.dist(found.float(), expected) / expected.norm())
            return torch.stack(errors).cpu()

    with dw.Runtime("cuda") as runtime, ThreadPoolExecutor(THREADS) as pool:
        model = dw.load("wenet-conv2d4", state, "float16", runtime)
        errors = torch.cat(list(pool.map(work, range(THREADS))))
    assert len(errors) == CALLS
    assert (errors < reference.TOLERANCES["float16"]).all()


def test_a_forked_worker_is_told_to_use_spawn():
    runtime, x = dw.Runtime(tune="heuristic"), np.ones((1, 20, 80), np.float32)
    model = dw.load("wenet-conv2d4", "random", runtime=runtime, params={"width": 8})
    axpby, on_gpu = dw.elementwise(sources.AXPBY, a=1, b=1, runtime=runtime), torch.tensor(x).cuda()
    calls = [lambda: model(x), lambda: model(on_gpu), lambda: axpby(on_gpu, on_gpu)]
    calls.append(lambda: dw.conv1d(x, x, runtime=dw.Runtime(tune="heuristic")))
    expected, *_ = [call() for call in calls]

    def child():
        for call in calls:
            with pytest.raises(dw.DeviceError, match="spawn"):
                call()
        runtime.close()
        assert dw.conv1d(x, x, runtime=dw.Runtime("cpu")).item() == 1600

    worker = multiprocessing.get_context("fork").Process(target=child)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert (model(x) == expected).all()


@pytest.mark.parametrize(("before", "outcome"), [("pass", "cuda:0"), ("cuda.cuInit(0)", "spawn")])
def test_a_fork_is_harmless_only_before_cuda_starts(before, outcome):
    program = f"""
import ctypes, os, dnnwrap
cuda, runtime = ctypes.CDLL("libcuda.so.1"), dnnwrap.Runtime()
{before}
if os.fork():
    os.wait()
else:
    try:
        print(runtime.device)
    except dnnwrap.DeviceError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert outcome in done.stdout


def test_a_worker_that_imports_us_only_after_pytorch_forked_it_is_told_to_use_spawn():
    program = """
import os, torch
torch.ones(1, device="cuda")
if os.fork():
    os.wait()
else:
    import dnnwrap
    try:
        print(dnnwrap.Runtime().device, flush=True)
    except dnnwrap.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "CUDA_ERROR_NOT_INITIALIZED" in done.stdout and "spawn" in done.stdout, done.stderr


def test_threads_with_host_arrays_share_the_staging_buffers():
    batches = [np.stack(clips([length] * 4)) for length in (2000, 40_000, 9000, 160_000, 5000)]
    with dw.Runtime("cuda") as runtime:
        model = dw.load("wenet-conv2d4", "random", runtime=runtime).from_audio()
        model.warmup(4, 160_000)
        expected = [model(torch.from_numpy(x).cuda()).cpu().numpy() for x in batches]
        with ThreadPoolExecutor(THREADS) as pool:
            for index, y in enumerate(pool.map(model, batches * 100)):
                np.testing.assert_array_equal(y, expected[index % len(batches)])


def test_a_dask_cluster_of_two_workers_on_one_gpu(tmp_path):
    import distributed

    files = noises(tmp_path / "in", 40)
    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dw.Runtime("cuda") as runtime:
        model = dw.load("wenet-conv2d4", "random", runtime=runtime)
        options = {"n_workers": 2, "threads_per_worker": 1, "local_directory": str(tmp_path)}
        with distributed.LocalCluster(
            **options, **places, scheduler_kwargs={"dashboard": False}
        ) as cluster:
            address = cluster.scheduler_address
            report = dw.run_corpus(model, tmp_path / "in", tmp_path / "out", batch=4, dask=address)
        assert report.written == len(files)
        for source in files:
            assert_as_alone(model, source, tmp_path / "out" / f"{source.stem}.npy")
