"""Whether the packages that a GPU needs are installed."""

from importlib.util import find_spec

from dnnwrap.errors import DeviceError


def check_cuda_extra(driver: int | None) -> None:
    """Raise unless a CUDA extra is installed that suits this version of the driver."""
    newest = min(driver // 1000, 13) if driver else 13
    if newest < 12:
        raise DeviceError(f"the NVIDIA driver runs CUDA {newest}. Update it to 525 or newer.")
    cure = f"Install the CUDA extra: pip install 'dnnwrap[cu{newest}]'."
    for package in ("cuda", "cuda.bindings", "cuda.core", "cuda.pathfinder"):
        if find_spec(package) is None:
            raise DeviceError(f"the package {package} is missing. {cure}")
    from cuda import bindings

    if driver and int(bindings.__version__.split(".")[0]) > driver // 1000:
        raise DeviceError(f"cuda.bindings {bindings.__version__} is too new for the driver. {cure}")
