# mypy: allow-subclassing-any
"""WeNet's Conformer encoder, with attention over the whole input.

As there, a mask or a cache that is left out is an empty tensor on the CPU, not None.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers.tensors import Tensor

_DROPOUT = 0.1
_MOST_POSITIONS = 5000
_NO_MASK = torch.ones(0, 0, 0, dtype=torch.bool)
_NO_CACHE = torch.zeros(0, 0, 0, 0)


class GlobalCmvn(nn.Module):
    def __init__(self, mean: Tensor, istd: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("istd", istd)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.istd


class _RelativePositions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.dropout = math.sqrt(width), nn.Dropout(_DROPOUT)
        rates = (torch.arange(0, width, 2) * (-math.log(10_000) / width)).exp()
        angles = torch.arange(_MOST_POSITIONS)[:, None] * rates
        self.pe = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None]

    def forward(self, x: Tensor, offset: int = 0) -> tuple[Tensor, Tensor]:
        self.pe = self.pe.to(x.device, x.dtype)  # it is no buffer. Following the dtype is ours
        scaled, end = x * self.gain, offset + x.size(1)
        assert end <= _MOST_POSITIONS
        positions = self.pe[:, offset:end]
        return self.dropout(scaled), self.dropout(positions)


class _Subsampling(nn.Module):
    def __init__(self, mels: int, width: int) -> None:
        super().__init__()
        first, second = nn.Conv2d(1, width, 3, 2), nn.Conv2d(width, width, 3, 2)
        self.conv = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())
        self.out = nn.Sequential(nn.Linear(width * ((mels - 3) // 4), width))
        self.pos_enc = _RelativePositions(width)

    def forward(self, x: Tensor, x_mask: Tensor, offset: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        maps = self.conv(x.unsqueeze(1))
        batch, channels, time, bins = maps.size()
        rows = maps.transpose(1, 2).contiguous().view(batch, time, channels * bins)
        y, positions = self.pos_enc(self.out(rows), offset)
        return y, positions, x_mask[:, :, 2::2][:, :, 2::2]


class _FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, activation: nn.Module) -> None:
        super().__init__()
        self.w_1, self.activation = nn.Linear(width, hidden), activation
        self.dropout, self.w_2 = nn.Dropout(_DROPOUT), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.w_1(x))
        return self.w_2(self.dropout(hidden))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.depth = heads, width // heads
        for name in ("q", "k", "v", "out", "pos"):
            self.add_module(f"linear_{name}", nn.Linear(width, width, bias=name != "pos"))
        self.pos_bias_u = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, self.depth)))
        self.pos_bias_v = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, self.depth)))
        self.dropout = nn.Dropout(0.0)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(x.size(0), -1, self.heads, self.depth)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        pos_emb: Tensor,
        cache: Tensor = _NO_CACHE,
    ) -> tuple[Tensor, Tensor]:
        inputs = (self.linear_q, query), (self.linear_k, key), (self.linear_v, value)
        projected = [self._by_head(linear(x)) for linear, x in inputs]
        q, k, v = (each.transpose(1, 2) for each in projected)
        q = q.transpose(1, 2)
        if cache.size(0):
            old_k, old_v = cache.split(self.depth, -1)
            k, v = torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)
        kept = torch.cat([k, v], -1)
        p = self._by_head(self.linear_pos(pos_emb)).transpose(1, 2)
        for_k, for_p = ((q + bias).transpose(1, 2) for bias in (self.pos_bias_u, self.pos_bias_v))
        scores = for_k @ k.transpose(-2, -1) + for_p @ p.transpose(-2, -1)
        scores = scores / math.sqrt(self.depth)
        if mask.size(2):
            hidden = mask.unsqueeze(1).eq(0)[:, :, :, : scores.size(-1)]
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0.0)
        else:
            weights = scores.softmax(-1)
        mixed = (self.dropout(weights) @ v).transpose(1, 2).contiguous()
        return self.linear_out(mixed.view(v.size(0), -1, self.heads * self.depth)), kept


class _Convolution(nn.Module):
    def __init__(
        self, width: int, kernel: int, activation: nn.Module, norm: str, causal: bool
    ) -> None:
        super().__init__()
        self.history, padding = (kernel - 1, 0) if causal else (0, kernel // 2)
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, padding=padding, groups=width)
        self.norm = {"batch_norm": nn.BatchNorm1d, "layer_norm": nn.LayerNorm}[norm](width)
        self.pointwise_conv2, self.activation = nn.Conv1d(width, width, 1), activation

    def forward(
        self, x: Tensor, mask_pad: Tensor = _NO_MASK, cache: Tensor = _NO_CACHE
    ) -> tuple[Tensor, Tensor]:
        x = x.transpose(1, 2)
        if mask_pad.size(2):
            x.masked_fill_(~mask_pad, 0.0)  # which writes the caller's tensor
        if self.history:
            x = torch.cat([cache, x], 2) if cache.size(2) else functional.pad(x, (self.history, 0))
            assert x.size(2) > self.history
            kept = x[:, :, -self.history :]
        else:
            kept = torch.zeros(0, 0, 0, dtype=x.dtype, device=x.device)
        y = self.depthwise_conv(functional.glu(self.pointwise_conv1(x), 1))
        if isinstance(self.norm, nn.LayerNorm):
            y = self.activation(self.norm(y.transpose(1, 2))).transpose(1, 2)
        else:
            y = self.activation(self.norm(y))
        y = self.pointwise_conv2(y)
        if mask_pad.size(2):
            y.masked_fill_(~mask_pad, 0.0)
        return y.transpose(1, 2), kept


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, convolution: _Convolution) -> None:
        super().__init__()
        self.self_attn = _Attention(width, heads)
        self.feed_forward = _FeedForward(width, hidden, convolution.activation)
        self.feed_forward_macaron = _FeedForward(width, hidden, convolution.activation)
        self.conv_module = convolution
        for name in ("ff", "mha", "ff_macaron", "conv", "final"):
            self.add_module(f"norm_{name}", nn.LayerNorm(width))
        self.dropout = nn.Dropout(_DROPOUT)

    def forward(
        self,
        x: Tensor,
        mask: Tensor,
        pos_emb: Tensor,
        mask_pad: Tensor = _NO_MASK,
        att_cache: Tensor = _NO_CACHE,
        cnn_cache: Tensor = _NO_CACHE,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = x + 0.5 * self.dropout(self.feed_forward_macaron(self.norm_ff_macaron(x)))
        normed = self.norm_mha(x)
        y, keys_and_values = self.self_attn(normed, normed, normed, mask, pos_emb, att_cache)
        x = x + self.dropout(y)
        history = torch.zeros(0, 0, 0, dtype=x.dtype, device=x.device)  # never read, as upstream's
        y, history = self.conv_module(self.norm_conv(x), mask_pad, cnn_cache)
        x = x + self.dropout(y)
        x = x + 0.5 * self.dropout(self.feed_forward(self.norm_ff(x)))
        return self.norm_final(x), mask, keys_and_values, history


class ConformerEncoder(nn.Module):
    def __init__(
        self,
        input_size: int,
        output_size: int = 256,
        attention_heads: int = 4,
        linear_units: int = 2048,
        num_blocks: int = 6,
        global_cmvn: GlobalCmvn | None = None,
        cnn_module_kernel: int = 15,
        causal: bool = False,
        cnn_module_norm: str = "batch_norm",
    ) -> None:
        super().__init__()
        width, swish = output_size, nn.SiLU()  # every layer shares the one module
        self.global_cmvn, self.embed = global_cmvn, _Subsampling(input_size, width)
        self.after_norm, self.encoders = nn.LayerNorm(width), nn.ModuleList()
        for _ in range(num_blocks):
            convolution = _Convolution(width, cnn_module_kernel, swish, cnn_module_norm, causal)
            self.encoders.append(_Layer(width, attention_heads, linear_units, convolution))

    def forward(self, xs: Tensor, xs_lens: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, time, width), and the mask of its valid frames, (batch, 1, time)."""
        batch, time = xs_lens.size(0), xs.size(1)
        frames = torch.arange(0, time, device=xs_lens.device).unsqueeze(0).expand(batch, time)
        is_padding = frames >= xs_lens.unsqueeze(-1)
        valid = ~is_padding.unsqueeze(1)
        if self.global_cmvn is not None:
            xs = self.global_cmvn(xs)
        xs, positions, valid = self.embed(xs, valid)
        attended = valid
        for layer in self.encoders:
            xs, attended, _, _ = layer(xs, attended, positions, valid)
        return self.after_norm(xs), valid
