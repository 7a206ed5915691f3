"""From samples to features."""

from dnnwrap.backends.cuda.kernels.audio import log_mel, resample, stats

FAMILIES = (resample.FAMILY, log_mel.FAMILY, *stats.FAMILIES)
