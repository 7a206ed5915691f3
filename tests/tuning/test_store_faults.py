"""The store under a real kill, and in a folder that is really read-only."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from dnnwrap.tuning.store import Store

START = """
import os, pathlib, resource, signal, sys
from dnnwrap.tuning.store import Store

store = Store(pathlib.Path(sys.argv[1]))
"""
KILLED = """
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # so that the write past the limit is fatal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
store.write("plan", 0, "", bytes(100_000))
"""
READER = """
if os.geteuid() == 0:
    os.seteuid(65534)  # root ignores permissions
store.write("plan", 1, "", b"new")
assert (store.read("plan", 0), store.read("plan", 1)) == (b"old", None)
assert store.failure == "Permission denied"
"""


def status_of(program, folder):
    return subprocess.run([sys.executable, "-c", START + program, folder]).returncode


def test_a_kill_in_mid_write_leaves_the_old_entry(tmp_path):
    store = Store(tmp_path)
    store.write("plan", 0, "", b"old")
    assert status_of(KILLED, tmp_path) == -signal.SIGXFSZ
    assert [path.stat().st_size for path in store.folder.glob(".*.partial")] == [5000]
    assert store.read("plan", 0) == b"old"
    store.write("plan", 0, "", b"new")
    assert store.read("plan", 0) == b"new"


def test_a_read_only_store_is_read_and_never_fails():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is closed to other users
        store = Store(Path(folder))
        store.write("plan", 0, "", b"old")
        for path in (*store.folder.iterdir(), store.folder, Path(folder)):
            path.chmod(0o555)
        assert status_of(READER, folder) == 0
