"""Host arrays on their way through a device's memory. The CPU backend takes a GPU's number."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.execution import staging
from tests.audio import clips
from tests.corpora import assert_as_alone, noises, small

PATIENCE = 60  # seconds, after which a wait is a deadlock


@pytest.fixture
def apart(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "device", 0)
        runtime = dw.Runtime("cpu")
    with runtime:
        assert runtime.executor().device == 0
        yield runtime


def wenet(runtime):
    return dw.load("wenet-conv2d4", "random", runtime=runtime).from_audio()


def in_place(*arguments):
    with dw.Runtime("cpu") as runtime:
        return wenet(runtime)(*arguments)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("most_kept", [0, 1 << 20])
def test_each_kind_of_call_gives_what_it_does_in_place(apart, monkeypatch, most_kept):
    monkeypatch.setattr(staging, "_MOST_KEPT", most_kept)
    model, x = wenet(apart), np.stack(clips([4000] * 3))
    for batch in (x, np.asfortranarray(x), x[::-1, ::2], (x * 32767).astype(np.int16)):
        assert_close(model(batch), in_place(batch))
    assert_close(model(x, [4000, 0, 2500])[0], in_place(x, [4000, 0, 2500])[0])
    items = [x[0], x[1, :2500]]
    for found, expected in zip(model(items), in_place(items), strict=True):
        assert_close(found, expected)
    stream = model.stream()
    parts = [stream.push(part) for part in np.array_split(x[0], 5)]
    assert_close(np.concatenate([*parts, stream.flush()]), in_place(x)[0])


def test_more_threads_than_buffers_each_get_their_own_result(apart):
    model, batches = wenet(apart), [np.stack(clips([n] * 2)) for n in (2000, 9000, 3000, 16_000)]
    expected = [in_place(x) for x in batches]
    with ThreadPoolExecutor(6) as pool:
        for index, y in enumerate(pool.map(model, batches * 10, timeout=PATIENCE)):
            assert_close(y, expected[index % len(batches)])


def test_a_copy_holds_up_no_other_call_but_does_hold_up_closing(apart, monkeypatch):
    model, x, backend = wenet(apart), np.stack(clips([3000])), apart.executor().backend
    expected, read = model(x), backend.read
    is_reading, may_go_on = threading.Event(), threading.Event()

    def first_read(*arguments):
        monkeypatch.setattr(backend, "read", read)
        is_reading.set()
        assert may_go_on.wait(PATIENCE)
        read(*arguments)

    monkeypatch.setattr(backend, "read", first_read)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(model, x)
        assert is_reading.wait(PATIENCE)
        assert_close(model(x[:, ::-1]), in_place(x[:, ::-1]))
        closing = pool.submit(apart.close)
        with pytest.raises(TimeoutError):
            closing.result(0.05)
        may_go_on.set()
        np.testing.assert_array_equal(slow.result(PATIENCE), expected)
        closing.result(PATIENCE)
    with pytest.raises(dw.Error, match="closed"):
        model(x)


def test_a_failed_copy_gives_its_buffer_back(apart, monkeypatch):
    model, x = wenet(apart), np.stack(clips([3000]))
    expected = model(x)

    def refuse(*arguments):
        raise dw.DeviceError("the copy failed.")

    with monkeypatch.context() as patch:
        patch.setattr(apart.executor().backend, "read", refuse)
        for _ in range(staging._BUFFERS + 1):
            with pytest.raises(dw.DeviceError, match="copy failed"):
                model(x)
    np.testing.assert_array_equal(model(x), expected)


def test_a_corpus_whose_batches_overlap(apart, tmp_path):
    model, sources = small(runtime=apart), noises(tmp_path / "in", 15)
    sources.pop(7).write_text("not audio")
    report = dw.run_corpus(model, tmp_path / "in", tmp_path / "out", batch=2)
    assert (report.written, report.failed) == (14, 1)
    for source in sources:
        assert_as_alone(model, source, tmp_path / "out" / f"{source.stem}.npy")
