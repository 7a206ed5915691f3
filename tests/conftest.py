"""Tests are sorted by what they need. A need that is not met skips them, unless it is required."""

import functools
import importlib
import os
import shutil
from importlib.util import find_spec

import pytest

import dnnwrap as dw
from dnnwrap.backends import devices, extras
from dnnwrap.base.settings import Settings

pytest.register_assert_rewrite("tests.upstream.comparing")
pytest_plugins = ["tests.toy_fixtures"]

NEEDS = ("cudnn", "upstream", "gpu")  # each is also a folder and a marker


@functools.cache
def unmet(need):
    """Why a need is not met, or None."""
    if need == "upstream":
        missing = [name for name in ("torch", "transformers") if not find_spec(name)]
        return f"{' and '.join(missing)} not installed" if missing else None
    try:
        extras.check_cuda_extra(devices.driver_version() if need == "gpu" else None)
    except dw.Error as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=NEEDS,
        help="fail, and do not skip, where this need is not met",
    )
    parser.addoption(
        "--provider",
        choices=("cudnn", "kernels"),
        help="who convolves on a GPU, in each runtime that does not say",
    )
    parser.addoption(
        "--small-trials",
        action="store_true",
        help="on a GPU, time candidates and ceilings on small tensors, as a sanitizer needs",
    )


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers inherit it, and fill the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Many tests start a Python, which would otherwise compile the package each time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for need in NEEDS:
        config.addinivalue_line("markers", f"{need}: see docs/development.md")
    for need in config.getoption("--require"):
        if reason := unmet(need):
            raise pytest.UsageError(f"{need} is required: {reason}")
    if name := config.getoption("--provider"):
        force_provider(config, name)


def force_provider(config, name):
    """Before collection, which already makes the shared runtime."""
    parse, patch = Settings.parse, pytest.MonkeyPatch()

    def pinned(values):
        return parse({**values, "providers": values.get("providers") or [name, "numpy"]})

    patch.setattr(Settings, "parse", pinned)
    config.add_cleanup(patch.undo)


def pytest_ignore_collect(collection_path):
    # These import what they need at the top.
    need = collection_path.name
    need = "cudnn" if need in ("kernels", "emulator") else need
    return True if need in ("cudnn", "upstream") and unmet(need) else None


def pytest_report_header():
    return [f"not run, {need}: {unmet(need)}" for need in NEEDS if unmet(need)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in NEEDS:
            item.add_marker(item.path.parent.name)
        if item.get_closest_marker("gpu") and unmet("gpu"):
            item.add_marker(pytest.mark.skip(reason=unmet("gpu")))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DNNWRAP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def small_trials(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--small-trials"):
            patch.setattr("dnnwrap.backends.cuda.backend.CudaBackend.trial_limit", 1 << 18)
        yield


@pytest.fixture(scope="session")
def import_or_skip(pytestconfig):
    """For timm, JAX and Dask, whose absence should not stop the other upstream tests."""
    is_required = "upstream" in pytestconfig.getoption("--require")
    return importlib.import_module if is_required else pytest.importorskip


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def host_compiler():
    if not any(map(shutil.which, ("c++", "g++", "clang++"))):
        pytest.skip("no C++ compiler is installed")


@pytest.fixture
def compiler(device, request):
    """For a test that runs a user's C++ on each backend."""
    if device == "cpu":
        request.getfixturevalue("host_compiler")


@pytest.fixture(scope="session")
def runtime(device):
    """One for each backend, shared so that its kernels are compiled once."""
    with dw.Runtime(device) as shared:
        yield shared
