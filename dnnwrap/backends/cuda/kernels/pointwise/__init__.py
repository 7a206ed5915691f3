"""Kernels in which no thread needs another's result."""

from dnnwrap.backends.cuda.kernels.pointwise import elementwise, move, per_vector

FAMILIES = (*move.FAMILIES, *per_vector.FAMILIES, elementwise.FAMILY)
