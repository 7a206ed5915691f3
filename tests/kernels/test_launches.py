"""The driver's refusals, which come back through ctypes as plain numbers."""

import ctypes
from contextlib import ExitStack

import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda import driver, tensor_maps
from dnnwrap.backends.cuda.compiler import Loader
from dnnwrap.backends.cuda.kernels.ragged import upload
from dnnwrap.lowering.protocols import OutOfMemory, Rejected

pytestmark = pytest.mark.gpu


@pytest.fixture
def owner():
    driver.device_count()
    with ExitStack() as stack:
        stack.enter_context(driver.using_context(driver.primary_context(stack, 0)))
        yield stack


@pytest.mark.parametrize(
    ("blocks", "threads", "shared_bytes"), [(1, 2048, 0), (2**32 + 1, 32, 0), (1, 32, 1 << 20)]
)
def test_a_refused_launch_is_a_rejection(owner, blocks, threads, shared_bytes):
    words = (ctypes.c_uint64 * 512)()
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(words))
    architecture = "sm_{}{}".format(*driver.device_facts(0).capability)
    function = Loader(owner, architecture, dw.Runtime().store).load(upload.of("x").kernel)
    call = "cuFuncSetAttribute" if shared_bytes else "cuLaunchKernelEx"
    with pytest.raises(Rejected, match=f"{call} failed with CUDA_ERROR_INVALID"):
        driver.launcher(function, blocks, threads, arguments, shared_bytes)(0)


def test_a_refused_tensor_map_is_a_rejection(owner):
    if driver.device_facts(0).capability < (9, 0):
        pytest.skip("tensor maps are for sm_90")
    too_tall = tensor_maps.TensorMap(tensor_maps.Tiled((64, 512), (64,), (64, 257)))
    with pytest.raises(Rejected, match="cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID"):
        too_tall.point_at(driver.allocate(owner, 64 * 512 * 2))


def test_a_lack_of_memory_is_no_rejection(owner):
    with pytest.raises(OutOfMemory, match="Free some GPU memory"):
        driver.allocate(owner, 2 * driver.device_facts(0).memory)
