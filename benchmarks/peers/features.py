"""Each toolkit's features for a whole batch in PyTorch, with transformers' mel filters."""

from collections.abc import Callable

import torch
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank

from benchmarks.peers.tensors import Forward, Tensor

_WINDOW, _HOP, _RATE = 400, 160, 16_000


def kaldi(like: Tensor) -> Forward:
    filters = mel_filter_bank(
        257, 80, 20, 8000, _RATE, mel_scale="kaldi", triangularize_in_mel_space=True
    )
    bank, window = torch.tensor(filters).to(like), (_hann(False) ** 0.85 * 32768).to(like)

    def forward(x: Tensor) -> Tensor:
        frames = x.unfold(1, _WINDOW, _HOP)
        frames = frames - frames.mean(-1, keepdim=True)
        frames = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], -1)
        return (_power(frames * window, 512) @ bank).clamp(min=2**-23).log()

    return forward


def nemo(like: Tensor) -> Forward:
    bank, window = _slaney(257, 80).to(like), _hann(False).to(like)

    def forward(x: Tensor) -> Tensor:
        emphasized = functional.pad(x - 0.97 * functional.pad(x[:, :-1], (1, 0)), (200, 40))
        frames = emphasized.unfold(1, _WINDOW, _HOP)
        levels = (_power(frames * window, 512) @ bank + 2**-24).log()
        return (levels - levels.mean(1, keepdim=True)) / (levels.std(1, keepdim=True) + 1e-5)

    return forward


def whisper(like: Tensor, bins: int = 128) -> Forward:
    bank, window = _slaney(201, bins).to(like), _hann(True).to(like)

    def forward(x: Tensor) -> Tensor:
        filled = functional.pad(x, (0, 30 * _RATE - x.shape[1]))
        frames = functional.pad(filled, (200, 40), "reflect").unfold(1, _WINDOW, _HOP)
        levels = (_power(frames * window, _WINDOW) @ bank).clamp(min=1e-10).log10()
        floored = torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8)
        return ((floored + 4) / 4).transpose(1, 2)

    return forward


def compiled(forward: Forward) -> Callable[[Tensor], Tensor]:
    return torch.compile(forward, dynamic=False, fullgraph=True)


def _power(frames: Tensor, size: int) -> Tensor:
    """As pairs of reals, since Inductor fuses no complex arithmetic."""
    parts = torch.view_as_real(torch.fft.rfft(functional.pad(frames, (0, size - _WINDOW))))
    return parts[..., 0].square() + parts[..., 1].square()


def _hann(is_periodic: bool) -> Tensor:
    return torch.hann_window(_WINDOW, is_periodic, dtype=torch.float64)


def _slaney(frequencies: int, bins: int) -> Tensor:
    return torch.tensor(mel_filter_bank(frequencies, bins, 0, 8000, _RATE, "slaney", "slaney"))
