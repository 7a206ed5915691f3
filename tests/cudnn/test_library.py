"""A process that has, or could find, another cuDNN: ours is used, or there is a clear error."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dnnwrap.backends.cuda.cudnn import abi, library

PROGRAM = """
import ctypes, sys
from contextlib import ExitStack

for path in sys.argv[1:]:
    ctypes.CDLL(path)

import dnnwrap as dw
from dnnwrap.backends.cuda.cudnn import engines, library
from dnnwrap.backends.cuda.cudnn.provider import CudnnProvider
from dnnwrap.base.dtypes import FLOAT16
from dnnwrap.io import profile_file
from dnnwrap.ir.types import Shape
from dnnwrap.ops.conv import Conv
from dnnwrap.lowering.tasks import Task
from dnnwrap.base.settings import Settings

try:
    with ExitStack() as owner:
        h100 = engines.Profile(owner, profile_file.read("h100").gpu.cudnn_description)
        task = Task(Conv(64, 64), Shape(4, 16, 16, 64), FLOAT16)
        assert len(CudnnProvider(h100, Settings()).candidates((task,), 1 << 26)) > 1
    print(library.load().version, library.load().path)
    print(*{line.split()[-1] for line in open("/proc/self/maps") if "libcudnn" in line})
except dw.DeviceError as error:
    print("error:", error)
"""
FRONT, GRAPH = "libcudnn.so.9", "libcudnn_graph.so.9"
ENGINES = "libcudnn_engines_precompiled.so.9"


@pytest.fixture(scope="module")
def ours():
    return Path(library.load().path).parent


@pytest.fixture
def stub(tmp_path, host_compiler):
    """Builds a library of this name, whose functions return these numbers."""

    def built(name, **results):
        lines = [f'extern "C" long {key}() {{ return {each}; }}' for key, each in results.items()]
        compiler = next(filter(shutil.which, ("c++", "g++", "clang++")))
        command = [compiler, "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc++", "-", "-o", name]
        subprocess.run(command, input="\n".join(lines), text=True, check=True, cwd=tmp_path)
        return tmp_path / name

    return built


def outcome(*loaded_first, on_the_path=None):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if on_the_path:
        folders = [str(on_the_path), os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, "-c", PROGRAM, *loaded_first]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_refused(printed, *causes):
    assert printed.startswith("error:")
    for words in (*causes, "LD_LIBRARY_PATH", "pip install 'dnnwrap[cu"):
        assert str(words) in printed


@pytest.mark.parametrize("wrong", [FRONT, GRAPH, ENGINES, "libcudnn_*"])
def test_wrong_libraries_on_the_path_are_never_loaded(ours, stub, tmp_path, wrong):
    for path in ours.glob(wrong):
        stub(path.name)
    printed = outcome(on_the_path=tmp_path)
    assert printed.startswith(f"{library.load().version} {ours / FRONT}")
    assert str(tmp_path) not in printed


def test_the_one_that_is_already_loaded_is_used(ours, tmp_path):
    for path in ours.glob("libcudnn_*"):
        (tmp_path / path.name).symlink_to(path)
    printed = outcome(shutil.copy(ours / FRONT, tmp_path))
    assert printed.startswith(f"{library.load().version} {tmp_path / FRONT}")
    assert str((ours / FRONT).resolve()) not in printed.split()


def test_a_system_copy_of_the_same_release_is_not_loaded_beside_ours(ours, tmp_path):
    twin = shutil.copy(ours / GRAPH, tmp_path / f"libcudnn_graph.so.{library.load().version}")
    for path in {*ours.glob("libcudnn_*")} - {ours / GRAPH}:
        (tmp_path / path.name).symlink_to(path)
    printed = outcome(on_the_path=tmp_path)
    assert [word for word in printed.split() if "libcudnn_graph" in word] == [str(twin)]


@pytest.mark.parametrize(
    ("version", "cuda", "named"), [(90100, None, "cuDNN 9.1.0"), (99900, 11, "for CUDA 11")]
)
def test_a_loaded_one_that_does_not_suit_is_named(stub, tmp_path, version, cuda, named):
    results = dict.fromkeys(abi.SIGNATURES, 0) | {"cudnnGetVersion": version}
    results["cudnnGetCudartVersion"] = (cuda or library.load().cuda_major) * 1000
    stub(GRAPH, **results)
    assert_refused(outcome(stub(FRONT, **results)), tmp_path, named)


@pytest.mark.parametrize("name", [FRONT, GRAPH, ENGINES])
def test_a_wrong_library_that_is_already_loaded_is_named(stub, name):
    assert_refused(outcome(path := stub(name)), path)


def test_a_front_without_its_parts_does_not_abort(ours, tmp_path):
    assert_refused(outcome(shutil.copy(ours / FRONT, tmp_path)), tmp_path / GRAPH)
