"""Norms and statistics."""

from dnnwrap.backends.cuda.kernels.reduce import group_norm, item_stats, layer_norm, statistics

FAMILIES = (layer_norm.FAMILY, group_norm.FAMILY, item_stats.FAMILY, *statistics.FAMILIES)
