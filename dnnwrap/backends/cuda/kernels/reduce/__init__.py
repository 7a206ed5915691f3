"""Norms and statistics."""

from dnnwrap.backends.cuda.kernels.reduce import (
    attentive_stats,
    group_norm,
    item_stats,
    layer_norm,
    statistics,
)

FAMILIES = (
    attentive_stats.FAMILY,
    layer_norm.FAMILY,
    group_norm.FAMILY,
    item_stats.FAMILY,
    *statistics.FAMILIES,
)
