"""Each toolkit's recipe. Models' fingerprints leave out the keys that have these values."""

from dataclasses import replace

from dnnwrap.io.features.recipe import Recipe, Spectrogram, Waveform

_SPEECH = Spectrogram("", window_size=400, hop=160, fft_size=512, power=2, low=0.0, high=None)
_KALDI = replace(
    _SPEECH,
    remove_dc=True,
    preemphasis=0.97,
    window="povey",
    mel_scale="kaldi",
    low=20.0,
    floor=2.0**-23,
    log="ln",
)

PRESETS: dict[str, Recipe] = {
    each.type: each
    for each in (
        replace(_KALDI, type="kaldi_fbank", gain=32768.0, edges="snip"),
        replace(
            _SPEECH,
            type="nemo",
            padding_mode="zeros",
            drop_last=True,
            preemphasis=0.97,
            window="hanning",
            log_offset=2.0**-24,
            log="ln",
            normalize=True,
        ),
        replace(
            _SPEECH,
            type="whisper",
            chunk_size=480_000,
            drop_last=True,
            fft_size=400,
            dynamic_range=8.0,
            shift=4.0,
            scale=0.25,
        ),
        replace(_KALDI, type="icefall", edges="kaldi", padding_mode="symmetric", high=7600.0),
        replace(
            _SPEECH,
            type="speechbrain",
            padding_mode="zeros",
            window="periodic_hamming",
            fft_size=400,
            mel_scale="speechbrain",
            log="db",
            dynamic_range=80.0,
            subtract_mean=True,
        ),
        Spectrogram("mel"),
        Waveform("waveform"),
    )
}
