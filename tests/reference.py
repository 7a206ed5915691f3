"""What the layers and models should compute, in float64 and from the definitions.

It shares no code with dnnwrap. Arrays are in PyTorch's layouts.
"""

import math

import ml_dtypes
import numpy as np

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}

_erf = np.vectorize(math.erf, otypes=[float])
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.where(x < 0, 0, x),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "leaky_relu": lambda x: np.where(x < 0, x / 100, x),
    "elu": lambda x: np.where(x < 0, np.exp(np.minimum(x, 0)) - 1, x),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "swoosh_l": lambda x: np.logaddexp(0, x - 4) - 0.08 * x - 0.035,
    "swoosh_r": lambda x: np.logaddexp(0, x - 1) - 0.08 * x - 0.313261687,
}


def f64(array):
    return np.asarray(array).astype(np.float64)


def assert_close(found, expected, dtype="float32"):
    assert found.shape == expected.shape
    error = np.linalg.norm(f64(found) - expected)
    assert error <= TOLERANCES[dtype] * np.linalg.norm(expected)


def normal(rng, shape, dtype="float32", scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(DTYPES[dtype])


def weight_and_bias(rng, shape, dtype="float32"):
    return normal(rng, shape, dtype, math.prod(shape[1:]) ** -0.5), normal(rng, shape[:1], dtype)


def conv2d(
    x,
    weight,
    bias=None,
    stride=(1, 1),
    padding=((0, 0), (0, 0)),
    dilation=(1, 1),
    groups=1,
    activation=None,
    residual=None,
):
    x, weight = np.pad(f64(x), ((0, 0), (0, 0), *padding)), f64(weight)
    outputs, depth, *kernel = weight.shape
    height, width = (
        (size - d * (k - 1) - 1) // s + 1
        for size, k, s, d in zip(x.shape[2:], kernel, stride, dilation, strict=True)
    )
    y = np.zeros((len(x), outputs, height, width))
    for group in range(groups):
        ins = slice(group * depth, (group + 1) * depth)
        outs = slice(group * outputs // groups, (group + 1) * outputs // groups)
        for i, j in np.ndindex(*kernel):
            tap = x[:, ins, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]]
            product = np.tensordot(weight[outs, :, i, j], tap[:, :, :height, :width], (1, 1))
            y[:, outs] += product.swapaxes(0, 1)
    if bias is not None:
        y += f64(bias)[:, None, None]
    return ACTIVATIONS[activation](y if residual is None else y + f64(residual))


def conv1d(x, weight, bias=None, stride=1, padding=(0, 0), dilation=1, groups=1, activation=None):
    geometry = ((1, stride), ((0, 0), padding), (1, dilation), groups)
    return conv2d(x[:, :, None], weight[:, :, None], bias, *geometry, activation)[:, :, 0]


def conv_transpose2d(x, weight, bias, stride, padding, output_padding, dilation, groups):
    """Each input pixel adds the whole kernel to the result."""
    x, weight = f64(x), f64(weight)
    inputs, depth, *kernel = weight.shape
    spans = [(n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True)]
    whole = [n + d * (k - 1) for n, d, k in zip(spans, dilation, kernel, strict=True)]
    y = np.zeros((len(x), depth * groups, *np.add(whole, output_padding)))
    for group, i, j in np.ndindex(groups, *kernel):
        ins = slice(group * inputs // groups, (group + 1) * inputs // groups)
        tap = y[:, group * depth : (group + 1) * depth, i * dilation[0] :, j * dilation[1] :]
        product = np.einsum("nchw,co->nohw", x[:, ins], weight[ins, :, i, j])
        tap[:, :, : spans[0] : stride[0], : spans[1] : stride[1]] += product
    return crop(y, padding) + (0 if bias is None else by_channel(bias))


def crop(x, sides):
    (top, bottom), (left, right) = sides
    return x[..., top : max(x.shape[2] - bottom, 0), left : max(x.shape[3] - right, 0)]


def by_channel(values):
    return f64(values)[:, None, None]


def batch_norm(x, weight, bias, running_mean, running_var, eps=1e-5):
    standard = (f64(x) - by_channel(running_mean)) / np.sqrt(by_channel(running_var) + eps)
    return standard * by_channel(weight) + by_channel(bias)


def _standardized(x, axis, eps):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def group_norm(x, groups, weight, bias, eps=1e-5):
    standard = _standardized(f64(x).reshape(len(x), groups, -1), 2, eps).reshape(x.shape)
    return standard * by_channel(weight) + by_channel(bias)


def layer_norm(x, weight, bias, eps=1e-5):
    return _standardized(f64(x), 1, eps) * by_channel(weight) + by_channel(bias)


def glu(x):
    values, gates = np.split(f64(x), 2, axis=1)
    return values * ACTIVATIONS["sigmoid"](gates)


def max_pool2d(x, kernel, stride, padding):
    x = np.pad(f64(x), ((0, 0), (0, 0), *padding), constant_values=-np.inf)
    starts = (range(0, n - k + 1, s) for n, k, s in zip(x.shape[2:], kernel, stride, strict=True))
    rows, columns = starts
    y = np.empty((*x.shape[:2], len(rows), len(columns)))
    for i, j in np.ndindex(*y.shape[2:]):
        y[..., i, j] = x[..., rows[i] :, columns[j] :][..., : kernel[0], : kernel[1]].max((2, 3))
    return y


def avg_pool2d(x, kernel, stride, padding, ceil_mode=False, count_include_pad=True):
    def spans(length, size, step, pads):
        count = (math.ceil if ceil_mode else math.floor)((length + sum(pads) - size) / step) + 1
        starts = (at for at in range(-pads[0], length, step)[: max(count, 0)])
        return [(start, min(start + size, length + pads[1])) for start in starts]

    rows, columns = map(spans, x.shape[2:], kernel, stride, padding)
    y = np.empty((*x.shape[:2], len(rows), len(columns)))
    for i, j in np.ndindex(*y.shape[2:]):
        (top, bottom), (left, right) = rows[i], columns[j]
        window = f64(x[..., max(top, 0) : bottom, max(left, 0) : right])
        count = (bottom - top) * (right - left) if count_include_pad else window[0, 0].size
        y[..., i, j] = window.sum((2, 3)) / count
    return y


WENET = {  # (kernel, stride) of each convolution; the Linear's name; frequencies left
    "wenet-conv2d4": ([(3, 2), (3, 2)], "out.0", 19),
    "wenet-conv2d6": ([(3, 2), (5, 3)], "linear", 12),
    "wenet-conv2d8": ([(3, 2), (3, 2), (3, 2)], "linear", 9),
}
WHISPER = {  # mels, width
    "whisper-tiny": (80, 384),
    "whisper-base": (80, 512),
    "whisper-small": (80, 768),
    "whisper-medium": (80, 1024),
    "whisper-large-v3": (128, 1280),
}


def _state(rng, prefix, shapes):
    return {
        f"{prefix}{layer}.{part}": values
        for layer, shape in shapes.items()
        for part, values in zip(("weight", "bias"), weight_and_bias(rng, shape), strict=True)
    }


def wenet_checkpoint(name, rng, cmvn=True):
    convs, linear, columns = WENET[name]
    shapes = {f"conv.{2 * i}": (256, 256 if i else 1, k, k) for i, (k, _) in enumerate(convs)}
    state = _state(rng, "encoder.embed.", shapes | {linear: (256, 256 * columns)})
    if cmvn:
        state["encoder.global_cmvn.mean"] = normal(rng, (80,))
        state["encoder.global_cmvn.istd"] = rng.uniform(0.5, 2, 80).astype(np.float32)
    return state


def wenet(name, state, x):
    convs, linear, _ = WENET[name]
    x = f64(x) - f64(state.get("encoder.global_cmvn.mean", 0))
    x = (x * f64(state.get("encoder.global_cmvn.istd", 1)))[:, None]
    for i, (_, stride) in enumerate(convs):
        layer = f"encoder.embed.conv.{2 * i}"
        weight, bias = state[f"{layer}.weight"], state[f"{layer}.bias"]
        x = conv2d(x, weight, bias, (stride, stride), activation="relu")
    flat = x.transpose(0, 2, 1, 3).reshape(len(x), x.shape[2], -1)
    layer = f"encoder.embed.{linear}"
    return flat @ f64(state[f"{layer}.weight"]).T + f64(state[f"{layer}.bias"])


def whisper_checkpoint(name, rng):
    mels, width = WHISPER[name]
    state = _state(rng, "model.encoder.", {"conv1": (width, mels, 3), "conv2": (width, width, 3)})
    return state | {"model.encoder.embed_positions.weight": normal(rng, (1500, width), scale=0.3)}


def whisper(state, x):
    for layer, stride in (("model.encoder.conv1", 1), ("model.encoder.conv2", 2)):
        weight, bias = state[f"{layer}.weight"], state[f"{layer}.bias"]
        x = conv1d(x, weight, bias, stride, (1, 1), activation="gelu")
    return x.transpose(0, 2, 1) + f64(state["model.encoder.embed_positions.weight"][: x.shape[2]])
