"""Norms and statistics."""

from dnnwrap.backends.cuda.kernels.reduce import group_norm, layer_norm, statistics

FAMILIES = (layer_norm.FAMILY, group_norm.FAMILY, *statistics.FAMILIES)
