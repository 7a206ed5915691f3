"""The driver's refusals, which come back through ctypes as plain numbers."""

import ctypes
from contextlib import ExitStack

import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.compiler import Loader
from dnnwrap.backends.cuda.kernels import upload
from dnnwrap.planning.protocols import Rejected


@pytest.mark.gpu
@pytest.mark.parametrize(("blocks", "threads"), [(1, 2048), (2**32 + 1, 32)])
def test_a_refused_launch_is_a_rejection(blocks, threads):
    words = (ctypes.c_uint64 * 512)()
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(words))
    driver.device_count()
    architecture = "sm_{}{}".format(*driver.device_facts(0).capability)
    with ExitStack() as owner:
        owner.enter_context(driver.using_context(driver.primary_context(owner, 0)))
        function = Loader(owner, architecture, dw.Runtime().store).load(upload.PASS.kernel)
        with pytest.raises(Rejected, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID"):
            driver.launcher(function, blocks, threads, arguments)(0)
