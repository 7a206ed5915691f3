"""The store's files under faults."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.tuning import store as module
from dnnwrap.tuning.store import Store


@pytest.fixture
def store(tmp_path):
    filled = Store(tmp_path)
    filled.write("plan", ("gpu", "9.19"), "a model", b"content")
    return filled


def only_file(store):
    [path] = store.folder.iterdir()
    return path


def test_an_entry_is_found_by_its_whole_key_and_is_private(store):
    assert store.read("plan", ("gpu", "9.19")) == b"content"
    assert store.read("plan", ("gpu", "9.20")) is None
    assert store.read("kernel", ("gpu", "9.19")) is None
    assert store.folder.stat().st_mode & 0o777 == 0o700
    assert json.loads(only_file(store).read_bytes().splitlines()[0])["format"] == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: b"",
        lambda content: b"[]\n",
        lambda content: content.replace(b"content", b"kontent"),
        lambda content: content.replace(b'"format": 1', b'"format": 2'),
    ],
)
def test_a_damaged_or_newer_entry_is_a_miss(store, damage):
    only_file(store).write_bytes(damage(only_file(store).read_bytes()))
    assert store.read("plan", ("gpu", "9.19")) is None
    assert [group.kind for group in store.contents()] == ["unreadable"]


def test_a_field_added_to_a_key_with_a_default_stales_nothing(store):
    @dataclass
    class Task:
        size: int

    store.write("choices", Task(3), "", b"old")
    later = make_dataclass("Task", [("size", int), ("fused", bool, False)])
    assert store.read("choices", later(3)) == b"old"
    assert store.read("choices", later(3, fused=True)) is None


def test_the_least_recently_used_entries_leave_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MOST_BYTES", 35_000)
    store = Store(tmp_path)
    for key in range(4):
        store.write("kernel", key, "", bytes(10_000))
        for path in store.folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        store.read("kernel", 0)
    assert [key for key in range(4) if store.read("kernel", key)] == [0, 2, 3]


def test_a_dead_writers_file_is_swept_and_clear_spares_other_files(store):
    for name in (".dead.partial", "notes.txt"):
        (store.folder / name).touch()
        os.utime(store.folder / name, (0, 0))
    store.write("kernel", 1, "", b"")
    assert not (store.folder / ".dead.partial").exists()
    assert store.clear() == 2
    assert only_file(store).name == "notes.txt"


def test_processes_that_write_one_entry_never_show_a_mixture(store):
    program = (
        "import sys, pathlib; from dnnwrap.tuning.store import Store\n"
        "store = Store(pathlib.Path(sys.argv[1]))\n"
        "for _ in range(100):\n"
        "    store.write('plan', 0, '', sys.argv[2].encode() * 200_000)\n"
        "    assert len(set(store.read('plan', 0))) == 1"
    )
    command = [sys.executable, "-c", program, store.folder.parent]
    writers = [subprocess.Popen([*command, letter]) for letter in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]


@pytest.mark.parametrize("mode", [0o707, 0o770])
def test_a_folder_that_others_can_write_is_not_trusted(store, mode):
    store.folder.chmod(mode)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert store.read("plan", ("gpu", "9.19")) is None


def test_a_folder_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    runtime, ones = dw.Runtime("cpu", cache_dir=tmp_path / "file"), np.ones((1, 1, 3), np.float32)
    assert dw.conv1d(ones, ones, runtime=runtime).item() == 3
    assert runtime.store.contents() == []


@pytest.mark.parametrize(
    "change",
    [
        lambda legs: legs[:-1],
        lambda legs: legs[1:],
        lambda legs: [[*leg[:2], [["old", "", False]]] for leg in legs],
    ],
)
def test_choices_that_this_version_cannot_follow_are_a_miss(tmp_path, change):
    def run():
        with dw.Runtime("cpu", cache_dir=tmp_path) as runtime:
            y = dw.load("wenet-conv2d4", "random", runtime=runtime)(np.ones((1, 7, 80)))
            return y, runtime.stats().tunings

    expected, _ = run()
    [path] = [p for p in Store(tmp_path).folder.iterdir() if b'"kind": "choices"' in p.read_bytes()]
    header, entry = map(json.loads, path.read_bytes().splitlines())
    content = json.dumps(entry | {"solutions": [change(entry["solutions"][0])]}).encode()
    header["sha256"] = hashlib.sha256(content).hexdigest()
    path.write_bytes(json.dumps(header).encode() + b"\n" + content)
    y, tunings = run()
    assert tunings == 1
    np.testing.assert_allclose(y, expected, atol=1e-5)
