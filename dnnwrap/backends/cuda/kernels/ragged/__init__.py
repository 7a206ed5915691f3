"""Packing items of different lengths into a micro-batch, and unpacking them."""

from dnnwrap.backends.cuda.kernels.ragged import fill_halo, pack, unpack

FAMILIES = (pack.FAMILY, unpack.FAMILY, fill_halo.FAMILY)
