"""Audio files as 16 kHz mono samples."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dnnwrap.errors import InputError

RATE = 16_000


def read(path: Path) -> NDArray[np.float32]:
    """Samples within ±1. Channels are averaged."""
    import soundfile
    import soxr

    try:
        # Through a file object, so that the content decides the format and not the name.
        with path.open("rb") as file:
            channels, rate = soundfile.read(
                file.fileno(), dtype="float32", always_2d=True, closefd=False
            )
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", error)
        raise InputError(
            f"it is neither a .npy file nor audio that libsndfile reads: {cause} "
            "Convert it to WAV or FLAC."
        ) from None
    samples = channels.mean(axis=1)
    if not len(samples):
        raise InputError("it holds no samples.")
    if not np.isfinite(samples).all():
        raise InputError("it holds samples that are NaN or infinite.")
    return samples if rate == RATE else soxr.resample(samples, rate, RATE)
