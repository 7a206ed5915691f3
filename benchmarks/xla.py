"""The front-ends in JAX, compiled by XLA."""

import os
from collections.abc import Callable
from typing import Any

from benchmarks.pytorch import State, Tensor
from benchmarks.workloads import FLOAT32, Precision


def compiled(family: str, state: State, x: Tensor, precision: Precision) -> Callable[[], Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    device = jax.devices("gpu" if x.is_cuda else "cpu")[0]
    weights = {key: jax.device_put(value.cpu().numpy(), device) for key, value in state.items()}
    features = jax.device_put(x.cpu().numpy(), device)
    exactness = "highest" if precision is FLOAT32 else None

    def conv(w: Any, layer: str, x: Any, stride: int, padding: int) -> Any:
        rank = x.ndim - 2
        y = jax.lax.conv_general_dilated(
            x, w[f"{layer}.weight"], [stride] * rank, [(padding,) * 2] * rank, precision=exactness
        )
        return y + w[f"{layer}.bias"].reshape(-1, *[1] * rank)

    def wenet(w: Any, x: Any) -> Any:
        x = jax.nn.relu(conv(w, "conv.0", x[:, None], 2, 0))
        x = jax.nn.relu(conv(w, "conv.2", x, 2, 0))
        flat = x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
        return jax.numpy.matmul(flat, w["out.0.weight"].T, precision=exactness) + w["out.0.bias"]

    def whisper(w: Any, x: Any) -> Any:
        x = jax.nn.gelu(conv(w, "conv1", x, 1, 1), approximate=False)
        x = jax.nn.gelu(conv(w, "conv2", x, 2, 1), approximate=False)
        return x.swapaxes(1, 2) + w["embed_positions.weight"][: x.shape[2]]

    forward = jax.jit({"wenet": wenet, "whisper": whisper}[family])
    return lambda: forward(weights, features).block_until_ready()
