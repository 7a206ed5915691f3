"""Each recipe on the CPU beside transformers' or torchaudio's own, on the same threads."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers

import dnnwrap as dw
from benchmarks.audio import RATE, speech
from benchmarks.lengths import Figure
from benchmarks.measuring import medians
from benchmarks.peers.tensors import Tensor


def figures(seconds: int = 30) -> Iterator[Figure]:
    x = speech(1, seconds * RATE)
    with dw.Runtime("cpu") as runtime:
        for name, theirs in _peers(x).items():
            ours = partial(dw.load(name, "random", runtime=runtime).features(), x.numpy())
            times = medians({"ours": ours, "theirs": theirs}, lambda: None)
            yield Figure(f"{name}, ms", *(time / 1e3 for time in times.values()))


def _peers(x: Tensor) -> dict[str, Callable[[], object]]:
    import torchaudio

    def extractor(kind: str, key: str = "raw_speech") -> Callable[[], object]:
        made = getattr(transformers, f"{kind}FeatureExtractor")()
        return partial(made, **{key: x[0].numpy()}, sampling_rate=RATE)

    fbank = partial(torchaudio.compliance.kaldi.fbank, num_mel_bins=80)
    mels = partial(torchaudio.transforms.MelSpectrogram, n_mels=80)
    hamming = mels(RATE, 400, hop_length=160, window_fn=torch.hamming_window, pad_mode="constant")
    decibels = torchaudio.transforms.AmplitudeToDB(top_db=80)
    slaney = {"norm": "slaney", "mel_scale": "slaney"}
    vocoders = mels(22_050, 1024, hop_length=256, f_max=8000, power=1, **slaney)

    def speechbrain() -> Tensor:
        levels = decibels(hamming(x))
        return levels - levels.mean(-1, keepdim=True)

    return {
        "wenet-conv2d4": lambda: fbank(x * 32768),
        "wespeaker-resnet34": lambda: fbank(x * 32768, window_type="hamming", subtract_mean=True),
        "zipformer": lambda: fbank(x, snip_edges=False, high_freq=-400),
        "nemo-dw-striding": extractor("Parakeet"),
        "whisper-tiny": extractor("Whisper"),
        "ecapa-tdnn": speechbrain,
        "hifigan": extractor("SpeechT5", "audio_target"),
        "hifigan-v1": lambda: vocoders(x).clamp(min=1e-5).log(),
        "wav2vec2-base": extractor("Wav2Vec2"),
    }
