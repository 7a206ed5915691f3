"""Convolutions that are not one GEMM."""

from dnnwrap.backends.cuda.kernels.conv import depthwise, direct, one_channel, separable

FAMILIES = (one_channel.FAMILY, direct.FAMILY, separable.FAMILY, depthwise.FAMILY)
