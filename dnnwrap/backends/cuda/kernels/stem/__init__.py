"""A one-channel convolution, recomputed inside the layer that reads it."""

from dnnwrap.backends.cuda.kernels.stem import stem_depthwise, stem_gemm, stem_norm, stem_separable

FAMILIES = (stem_gemm.FAMILY, stem_separable.FAMILY, stem_depthwise.FAMILY, stem_norm.FAMILY)
