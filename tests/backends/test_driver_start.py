"""What is said when cuInit fails, with a libcuda.so.1 that gives the status that it is told to."""

import pytest

from tests import installs

ASK = """
import dnnwrap as dw
try:
    print(dw.Runtime(DEVICE).device, flush=True)
except dw.DeviceError as error:
    print(error, flush=True)
"""
FORK = """
import os
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory, host_compiler):
    folder = installs.build_driver(tmp_path_factory.mktemp("driver"))

    def started(status, device, before=""):
        program = before + ASK.replace("DEVICE", repr(device))
        return installs.run(program, LD_LIBRARY_PATH=folder, INIT_STATUS=status)

    return started


@pytest.mark.parametrize("status", [3, 100, 803])
def test_the_drivers_own_words_are_given_and_no_fork_is_blamed(start, status):
    printed = start(status, "cuda").stdout
    assert f"(cuInit gave error {status}, ITS_NAME, its text)" in printed
    assert "fork" not in printed


def test_a_driver_that_fails_is_left_for_the_cpu_only_with_a_warning(start):
    done = start(3, "auto")
    assert done.stdout == "cpu\n"
    assert "runs on the CPU" in done.stderr and "ITS_NAME" in done.stderr


def test_the_toolkits_stub_is_no_gpu(start):
    assert "sees no GPU (cuInit gave error 34)" in start(34, "cuda").stdout


@pytest.mark.parametrize("before", [FORK, "import dnnwrap" + FORK], ids=["late", "early"])
def test_a_forked_process_is_told_to_use_spawn_whenever_it_imports_us(start, before):
    printed = start(3, "auto", before).stdout
    assert all(words in printed for words in ("was forked", "ITS_NAME", "spawn"))


def test_a_fork_is_not_blamed_for_another_error(start):
    printed = start(803, "cuda", FORK).stdout
    assert "fails to start (cuInit gave error 803" in printed and "fork" not in printed
