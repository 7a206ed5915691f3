"""Whether this machine can run dnnwrap on a GPU, and the cure for what it lacks."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

import numpy as np

from dnnwrap.backends import devices, extras
from dnnwrap.base.errors import DeviceError, Error
from dnnwrap.nn.functional import conv2d
from dnnwrap.runtime import Runtime


@dataclass(frozen=True)
class Finding:
    check: str
    status: str  # "ok"; "absent", for what only a GPU would need; or "failed"
    detail: str  # with the cure, where one is needed


def doctor() -> list[Finding]:
    """Check the driver, the GPUs and the libraries, and run a convolution on each device."""
    findings = [Finding("python", "ok", f"{platform.python_version()}, NumPy {np.__version__}")]

    def passes(check: str, probe: Callable[[], str], otherwise: str = "failed") -> bool:
        try:
            findings.append(Finding(check, "ok", probe()))
        except Error as error:
            is_absent = isinstance(error, devices.NoGpuError)
            findings.append(Finding(check, "absent" if is_absent else otherwise, str(error)))
        return findings[-1].status == "ok"

    passes("audio", _audio)
    passes("cpu", lambda: _convolves("cpu"))
    has_driver = passes("driver", _driver)
    severity = "failed" if has_driver else "absent"
    version = devices.driver_version() if has_driver else None
    has_extra = passes("cuda extra", lambda: _extra(version), severity)
    try:
        extras.check_one_cudnn(version)
    except Error as error:  # the environment is damaged, whether or not this machine has a GPU
        return [*findings, Finding("cudnn", "failed", str(error))]
    if has_extra and passes("cudnn", _cudnn, severity) and has_driver:
        from dnnwrap.backends.cuda import driver

        for index in range(driver.device_count()):
            passes(f"cuda:{index}", lambda index=index: _gpu(index))  # type: ignore[misc]
    return findings


def _audio() -> str:
    try:
        import av
        import soundfile
        import soxr  # noqa: F401
    except (ImportError, OSError) as error:
        raise Error(f"{error}. Install: pip install av soundfile soxr") from None
    ffmpeg = f"FFmpeg {av.ffmpeg_version_info} (PyAV {av.__version__})"
    return f"{ffmpeg}, libsndfile {soundfile.__libsndfile_version__}"


def _driver() -> str:
    version = devices.driver_version()
    return f"runs CUDA up to {version // 1000}.{version % 1000 // 10}"


def _extra(driver: int | None) -> str:
    extras.check_cuda_extra(driver)
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("cuda-bindings", "cuda-core"))


def _cudnn() -> str:
    from dnnwrap.backends.cuda.cudnn import library

    cudnn = library.load()
    return (
        f"{cudnn.version} for CUDA {cudnn.cuda_major}, from {cudnn.path} ({cudnn.found_via}); "
        f"NVRTC from {cudnn.nvrtc_path}"
    )


def _gpu(index: int) -> str:
    from dnnwrap.backends.cuda import driver

    name, (major, minor), memory, *_ = driver.device_facts(index)
    facts = f"{name}, sm_{major}{minor}, {memory >> 20} MiB"
    if not driver.has_virtual_memory(index):
        facts += "; no virtual memory management, so a runtime takes all of arena_limit at once"
    return f"{facts}; {_convolves(f'cuda:{index}')}"


def _convolves(device: str) -> str:
    x, weight = np.ones((1, 8, 3, 3), np.float32), np.ones((8, 8, 3, 3), np.float32)
    with Runtime(device, tune="heuristic", arena_limit="16MiB") as runtime:
        y = conv2d(x, weight, runtime=runtime)
    if not (y == x.size).all():
        raise DeviceError(f"a convolution gave {y.ravel()[0]}, not {x.size}. Reinstall dnnwrap.")
    return "a test convolution is right"
