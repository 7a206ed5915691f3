"""Dense convolutions, as implicit GEMMs."""

from dnnwrap.backends.cuda.kernels.gemm import float_gemm, hopper_gemm, split_gemm, tensor_gemm

FAMILIES = (float_gemm.FAMILY, hopper_gemm.FAMILY, split_gemm.FAMILY, tensor_gemm.FAMILY)
