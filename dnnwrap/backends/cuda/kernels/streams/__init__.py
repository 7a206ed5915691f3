"""Reading and writing the state of streams."""

from dnnwrap.backends.cuda.kernels.streams import gather_taps, keep_rows

FAMILIES = (gather_taps.FAMILY, keep_rows.FAMILY)
