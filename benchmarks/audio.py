"""From float32 samples on the GPU to features, and on to a model's result."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

import dnnwrap as dw
from benchmarks import lengths
from benchmarks.lengths import Figure, WrongResultError
from benchmarks.measuring import medians
from benchmarks.peers import eager, fused
from benchmarks.peers import features as peers
from benchmarks.peers.tensors import Forward, Tensor, in_cuda_graph

# The model, the peer, the batch and the seconds. Whisper's 10 s are padded to 30.
FEATURES: dict[str, tuple[str, Callable[[Tensor], Forward], int, int]] = {
    "kaldi": (lengths.WENET, peers.kaldi, 32, 10),
    "nemo": ("nemo-dw-striding", peers.nemo, 32, 10),
    "whisper": (lengths.WHISPER, peers.whisper, 32, 10),
    "whisper.30s": (lengths.WHISPER, peers.whisper, 16, 30),
}
RATE = 16_000

_CLIP = Path(__file__).parents[1] / "examples" / "speech.wav"
_TOLERANCE = 2e-3  # of the largest difference


def speech(batch: int, samples: int) -> Tensor:
    """The example clip over and over, above a noise floor."""
    clip, rng = soundfile.read(_CLIP)[0], np.random.default_rng(0)
    repeated = np.resize(clip, (batch, samples)) + rng.normal(0, 0.003, (batch, samples))
    return torch.from_numpy(repeated).float()


def check_features(found: Tensor, exact: Tensor, theirs: Tensor) -> None:
    """Within the tolerance, or twice PyTorch's own error in float32."""
    ours, allowed = (float((each - exact).abs().max()) for each in (found, theirs))
    if found.shape != exact.shape or not ours <= max(_TOLERANCE, 2 * allowed):
        raise WrongResultError(f"the features are off by {ours:.1e}, and PyTorch's {allowed:.1e}")


def features(name: str) -> Iterator[Figure]:
    model, peer, batch, seconds = FEATURES[name]
    x, torch.backends.cuda.matmul.allow_tf32 = speech(batch, seconds * RATE).cuda(), False
    torch.compiler.reset()
    with dw.Runtime("cuda") as runtime:
        ours = partial(dw.load(model, "random", runtime=runtime).features(RATE), x)
        theirs = in_cuda_graph(peers.compiled(peer(x)), x)
        check_features(ours(), peer(x.double())(x.double()), theirs())
        yield from _timed(ours, theirs)


def wenet() -> Iterator[Figure]:
    x, torch.backends.cuda.matmul.allow_tf32 = speech(32, 10 * RATE).cuda(), False
    torch.compiler.reset()
    with dw.Runtime("cuda") as runtime, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        model, state = lengths.load(lengths.WENET, runtime)
        kaldi, network = peers.kaldi(x), fused.forward(lengths.WENET, state)
        fbank = peers.compiled(lambda samples: kaldi(samples).half())
        ours = partial(model.from_audio(RATE), x)
        theirs = in_cuda_graph(lambda samples: network(fbank(samples)), x)
        exact, first = {key: each.double() for key, each in state.items()}, x[:2].double()
        expected = eager.forward(lengths.WENET, exact)(peers.kaldi(first)(first))
        for call in (ours, theirs):
            lengths.check(call()[:2], expected)
        yield from _timed(ours, theirs)


def resample() -> Iterator[Figure]:
    """Each filter with the features after it. No peer has soxr's."""
    with dw.Runtime("cuda") as runtime:
        for name in (lengths.WENET, "zipformer"):
            model = dw.load(name, "random", runtime=runtime)
            for rate in (8000, 44_100, 48_000):
                x, made = speech(32, 10 * rate), model.features(rate)
                on_cpu = dw.load(name, "random", device="cpu").features(rate)
                call = partial(made, x.cuda())
                heard = np.s_[:1, :, :50]  # above 4 kHz, audio of 8 kHz has only its rounding
                lengths.check(call()[heard].cpu(), on_cpu(x[:1])[heard])
                [time] = medians({name: call}, torch.cuda.synchronize).values()
                yield Figure(f"{name} from {rate} Hz, us", time)


def _timed(ours: Callable[[], Tensor], theirs: Callable[[], Tensor]) -> Iterator[Figure]:
    times = medians({"ours": ours, "theirs": theirs}, torch.cuda.synchronize)
    yield Figure("a call, us", *times.values())
    yield Figure("speed-up", times["theirs"] / times["ours"])
