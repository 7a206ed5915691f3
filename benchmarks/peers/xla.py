"""The front-ends in JAX, compiled by XLA."""

import os
from collections.abc import Callable
from typing import Any

from benchmarks.peers import architectures
from benchmarks.peers.tensors import State, Tensor
from benchmarks.workloads import FLOAT32, Precision


def compiled(model: str, state: State, x: Tensor, precision: Precision) -> Callable[[], Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    device = jax.devices("gpu" if x.is_cuda else "cpu")[0]
    weights = {key: jax.device_put(value.cpu().numpy(), device) for key, value in state.items()}
    features = jax.device_put(x.cpu().numpy(), device)
    exactness = "highest" if precision is FLOAT32 else None

    def conv(w: Any, layer: str, x: Any, stride: int, padding: int) -> Any:
        rank, weight = x.ndim - 2, w[f"{layer}.weight"]
        geometry = ([stride] * rank, [(padding, padding)] * rank)
        groups = x.shape[1] // weight.shape[1]
        y = jax.lax.conv_general_dilated(
            x, weight, *geometry, feature_group_count=groups, precision=exactness
        )
        bias = w.get(f"{layer}.bias")
        return y if bias is None else y + bias.reshape(-1, *[1] * rank)

    def flatten_and_project(w: Any, x: Any) -> Any:
        layer = architectures.LINEAR_AFTER_FLATTEN[model]
        flat = x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
        product = jax.numpy.matmul(flat, w[f"{layer}.weight"].T, precision=exactness)
        return product + w[f"{layer}.bias"]

    def norm_over_time(w: Any, layer: str, x: Any) -> Any:
        normed = jax.nn.standardize(x.astype("float32"), axis=2, epsilon=architectures.EPSILON)
        shifted = normed * w[f"{layer}.weight"][:, None] + w[f"{layer}.bias"][:, None]
        return shifted.astype(x.dtype)

    def wenet(w: Any, x: Any) -> Any:
        x = jax.nn.relu(conv(w, "conv.0", x[:, None], 2, 0))
        return flatten_and_project(w, jax.nn.relu(conv(w, "conv.2", x, 2, 0)))

    def nemo(w: Any, x: Any) -> Any:
        x = jax.nn.relu(conv(w, "conv.0", x[:, None], 2, 1))
        for depthwise, pointwise in architectures.NEMO_PAIRS:
            x = jax.nn.relu(conv(w, pointwise, conv(w, depthwise, x, 2, 1), 1, 0))
        return flatten_and_project(w, x)

    def whisper(w: Any, x: Any) -> Any:
        x = jax.nn.gelu(conv(w, "conv1", x, 1, 1), approximate=False)
        x = jax.nn.gelu(conv(w, "conv2", x, 2, 1), approximate=False)
        return x.swapaxes(1, 2) + w["embed_positions.weight"][: x.shape[2]]

    def wav2vec2(w: Any, x: Any) -> Any:
        x = x[:, None]
        for layer, stride in architectures.WAV2VEC2_STRIDES.items():
            x = conv(w, f"{layer}.conv", x, stride, 0)
            if f"{layer}.layer_norm.weight" in w:
                x = norm_over_time(w, f"{layer}.layer_norm", x)
            x = jax.nn.gelu(x, approximate=False)
        return x.swapaxes(1, 2)

    forms = {
        "wenet-conv2d4": wenet,
        "nemo-dw-striding": nemo,
        "whisper-large-v3": whisper,
        "wav2vec2-base": wav2vec2,
    }
    forward = jax.jit(forms[model])
    return lambda: forward(weights, features).block_until_ready()
