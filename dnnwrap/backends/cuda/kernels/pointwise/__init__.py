"""Kernels in which no thread needs another's result."""

from dnnwrap.backends.cuda.kernels.pointwise import elementwise, move, pad, per_vector, pointwise

FAMILIES = (*move.FAMILIES, *per_vector.FAMILIES, pad.FAMILY, pointwise.FAMILY, elementwise.FAMILY)
