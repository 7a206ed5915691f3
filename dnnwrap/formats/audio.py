"""Audio files as 16 kHz mono samples."""

from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dnnwrap.errors import InputError

RATE = 16_000

_FRAMES_A_BLOCK = 1 << 18


def read(file: BinaryIO) -> NDArray[np.float32]:
    """Samples within ±1. Channels are averaged."""
    import soundfile
    import soxr

    try:
        sound = soundfile.SoundFile(_Nameless(file))
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"it is neither a .npy file nor audio that libsndfile reads: {error.error_string} "
            "Convert it to WAV or FLAC."
        ) from None
    with sound:
        # In blocks, since a header may claim any length, or none.
        blocks = [np.empty(0, np.float32)]
        try:
            while len(block := sound.read(_FRAMES_A_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"it is cut short or damaged, or lacks its length ({error.error_string}). "
                "Encode it again, to a file and not to a pipe."
            ) from None
    samples = np.concatenate(blocks)
    if not len(samples):
        raise InputError("it holds no samples.")
    if not np.isfinite(samples).all():
        raise InputError("it holds samples that are NaN or infinite.")
    return samples if sound.samplerate == RATE else soxr.resample(samples, sound.samplerate, RATE)


class _Nameless:
    """A file whose content alone decides its format: soundfile would go by a name like "a.raw"."""

    def __init__(self, file: Any) -> None:
        self.seek, self.tell, self.readinto = file.seek, file.tell, file.readinto
