"""Whether the packages that a GPU needs are installed, and the commands that install them.

PyTorch uses the same wheels, so a command is one that leaves it whole.
"""

import re
from collections.abc import Sequence
from importlib.util import find_spec

from dnnwrap.backends import wheels
from dnnwrap.backends.wheels import CudnnWheel, Torch
from dnnwrap.base.errors import DeviceError

OLDEST_CUDNN = (9, 10, 2)
_OLDEST = {"nvidia-cudnn-cu12": OLDEST_CUDNN, "nvidia-cuda-nvrtc-cu12": (12, 8)}
_NVRTC_13 = "nvidia-cuda-nvrtc"
_FIRST_DRIVERS = {12: 525, 13: 580}  # by each extra's CUDA


def check_cuda_extra(driver: int | None) -> None:
    """Raise unless a CUDA extra is installed that suits this version of the driver."""
    if driver and driver < 12000:
        raise DeviceError(
            f"the NVIDIA driver runs CUDA {driver // 1000}. Update it to {_FIRST_DRIVERS[12]} or "
            "newer."
        )
    for package in ("cuda", "cuda.bindings", "cuda.core", "cuda.pathfinder"):
        if find_spec(package) is None:
            raise DeviceError(f"the package {package} is missing. {cure(driver)}")
    from cuda import bindings

    if driver and int(bindings.__version__.split(".")[0]) > driver // 1000:
        raise DeviceError(
            f"cuda.bindings {bindings.__version__} is too new for the driver. {cure(driver)}"
        )


def check_one_cudnn(driver: int | None) -> None:
    """Raise if two cuDNN wheels share a folder."""
    for sharing in wheels.cudnn_wheels():
        if len(sharing) > 1:
            raise DeviceError(f"{overwritten(sharing)} {cure(driver)}")


def overwritten(sharing: Sequence[CudnnWheel]) -> str:
    names = " and ".join(map(str, sharing))
    return f"{names} have overwritten each other's files in {sharing[0].folder}."


def cure(driver: int | None = None) -> str:
    """The commands that give a working extra. `driver` is its newest CUDA, as 13000 for 13.0."""
    torch, folders = wheels.cuda_torch(), wheels.cudnn_wheels()
    newest = min(driver // 1000, 13) if driver else 13
    cudnns = {wheel.name for sharing in folders for wheel in sharing}
    major = torch.cuda_major if torch else min(_major_in_use(cudnns), newest)
    obstacle = _obstacle(torch, newest) if torch else None

    broken = {wheel.name for sharing in folders if _is_broken(sharing) for wheel in sharing}
    unwanted = sorted(broken | (cudnns - {f"nvidia-cudnn-cu{major}"}))
    if major == 12 and wheels.version(_NVRTC_13):  # it would be loaded in place of CUDA 12's
        unwanted.append(_NVRTC_13)
    wanted = [] if obstacle else [f"'dnnwrap[cu{major}]'"]
    if torch and torch.pins:
        wanted += [f"{name}=={torch.pins[name]}" for name in unwanted if name in torch.pins]
        wanted.append(f"torch=={torch.version}")  # pip keeps the pins only of what it is told

    steps = {"pip uninstall -y": unwanted, "pip install": wanted}
    commands = " && ".join(" ".join([verb, *names]) for verb, names in steps.items() if names)
    if obstacle:
        return f"{obstacle} To mend PyTorch, run: {commands}" if broken else obstacle
    return f"{'To mend that, run' if broken else 'Install the CUDA extra'}: {commands}"


def _major_in_use(cudnns: set[str]) -> int:
    """A lone cuDNN may be another framework's, which the other extra would overwrite."""
    if len(cudnns) == 1:
        return 12 if "nvidia-cudnn-cu12" in cudnns else 13
    return 12 if (wheels.version("cuda-bindings") or "").startswith("12.") else 13


def _is_broken(sharing: Sequence[CudnnWheel]) -> bool:
    """Uninstalling one of two wheels takes the other's files, which pip then believes are there."""
    first, *others = sharing
    return bool(others or (first.sizes and not any(first.folder.glob("libcudnn.so*"))))


def _obstacle(torch: Torch, newest: int) -> str | None:
    """Why no extra can be installed beside this PyTorch, with the ways around that."""
    major, apart = torch.cuda_major, "or give dnnwrap an environment of its own."
    is_too_old = any(
        tuple(map(int, re.findall(r"\d+", torch.pins[name]))) < oldest
        for name, oldest in _OLDEST.items()
        if name in torch.pins
    )
    if is_too_old or major not in _FIRST_DRIVERS:
        return (
            f"No CUDA extra suits PyTorch {torch.version}: each would replace its cuDNN or NVRTC. "
            f"Install PyTorch 2.8 or newer, for CUDA 12.8 to 13, {apart}"
        )
    if major > newest:
        return (
            f"PyTorch {torch.version} is for CUDA {major}, which the driver cannot run. Update the "
            f"driver to {_FIRST_DRIVERS[major]} or newer, install PyTorch for CUDA 12.8, {apart}"
        )
    return None
