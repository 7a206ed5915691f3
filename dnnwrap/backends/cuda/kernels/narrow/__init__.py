"""Convolutions of few channels, which read x once for all their taps."""

from dnnwrap.backends.cuda.kernels.narrow import narrow_gemm, one_output

FAMILIES = (narrow_gemm.SINGLE, narrow_gemm.UNIT, one_output.FAMILY)
