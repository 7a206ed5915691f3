"""Reading and writing the state of streams, and layers fused for the few rows of a push."""

from dnnwrap.backends.cuda.kernels.streams import (
    gather_taps,
    keep_rows,
    pack_glu,
    stream_separable,
)

FAMILIES = (gather_taps.FAMILY, keep_rows.FAMILY, pack_glu.FAMILY, stream_separable.FAMILY)
