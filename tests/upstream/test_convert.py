"""`convert`, against the modules themselves and the shipped models."""

import copy
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dnnwrap as dw
from dnnwrap.torch import accelerate, convert
from tests.upstream.comparing import assert_same, exact_inference, ours  # noqa: F401
from tests.upstream.networks import USUAL, seeded
from tests.upstream.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Lambda(nn.Module):
    """A function of a convolution's (2, 6, time) result, with weights to draw on."""

    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, nn.Conv1d(3, 6, 3, padding=1)
        shapes = {"v": (6,), "c": (6, 1), "one": (), "m": (6, 6), "k": (6, 6, 4), "pe": (1, 6, 99)}
        shapes |= {"g": (6, 2, 3), "k2": (4, 1, 3, 2), "wide": (5, 20)}
        self.w = nn.ParameterDict({key: torch.rand(shape) + 0.5 for key, shape in shapes.items()})

    def forward(self, x):
        return self.function(self.conv(x), self.w)


def layer_norm(y, w):
    centred = y - y.mean(1, keepdim=True)
    return w["c"] * (centred / (centred.pow(2).mean(1, keepdim=True) + 1e-5).sqrt()) + w["c"]


def attentive(y, w):
    weights = (y * w["c"]).softmax(-1)
    mean = (weights * y).sum(-1)
    return torch.cat([mean, (weights * (y - mean[..., None]) ** 2).sum(-1).clamp(1e-9).sqrt()], 1)


def image(y, w):
    return F.conv2d(y[:, :1, None], w["k2"][..., :1, :])[:, :, 0]


UNARY = "relu relu6 silu tanh sigmoid hardswish hardsigmoid mish gelu elu selu softplus hardtanh"
FUNCTIONS = {
    **{name: lambda y, w, name=name: getattr(F, name)(3 * y) for name in UNARY.split()},
    "trigonometry": lambda y, w: y.sin() * y.cos() - (-y).exp().log1p() + y.erf(),
    "powers": lambda y, w: (y.abs() + 1).rsqrt().reciprocal() ** 1.5 / (y.square() + 2).log(),
    "numbers first": lambda y, w: 2 ** (1 - y) + 3 / (y * y + 1),
    "constants first": lambda y, w: w["c"] - y + w["c"] / (y.abs() + 1) * w["one"],
    "alpha": lambda y, w: torch.add(y, y.tanh(), alpha=-2).sub(w["c"], alpha=3).add(1, alpha=2),
    "clamps": lambda y, w: y.clamp(-0.2, 0.3) + y.clamp(max=0) + torch.minimum(y, y.tanh()),
    "slopes": lambda y, w: F.prelu(y, w["v"]) + F.leaky_relu(y, 0.2) + F.celu(y, 2) + F.elu(y, 0.5),
    "softplus with arguments": lambda y, w: F.softplus(y, 3, 0.5) + F.gelu(y, approximate="tanh"),
    "in place": lambda y, w: y.mul_(2).add_(w["c"]).relu_().unsqueeze_(1).squeeze_(1),
    "snake": lambda y, w: y + (w["c"] + 1e-9).reciprocal() * torch.sin(w["c"] * y) ** 2,
    "snake with beta": lambda y, w: torch.sin(y * w["c"].exp()).square() / w["c"] + y,
    "glu": lambda y, w: F.glu(y, 1) * y.chunk(2, 1)[0] * y.split([1, 3, 2], 1)[1],
    "slices": lambda y, w: torch.cat([y[:, -2:, 1:-2], y.narrow(1, 1, 2)[..., 3:]], 1),
    "select": lambda y, w: y[:, -2],
    **{
        mode: lambda y, w, mode=mode: F.pad(y, (3, 1), mode)
        for mode in ("constant", "reflect", "replicate")
    },
    "pad to a multiple": lambda y, w: F.pad(y, (1, -(y.shape[-1] + 1) % 4)),
    "whole strides": lambda y, w: F.conv1d(F.pad(y, (2, -y.shape[-1] % 2)), w["k"], stride=2),
    "chomp": lambda y, w: F.conv1d(y, w["k"], padding=3, stride=2)[..., 1:-1],
    "same": lambda y, w: F.conv1d(y, w["k"], w["v"], padding="same", dilation=3),
    "groups": lambda y, w: F.conv1d(y, w["g"], groups=3),
    "transposed": lambda y, w: F.conv_transpose1d(y, w["k"], w["v"], 2, 1, 1)[..., 2:-1],
    "transposed groups": lambda y, w: F.conv_transpose1d(y, w["g"], None, 3, 0, 0, 2, 2),
    "two axes for one": image,
    "pools": lambda y, w: F.max_pool1d(y, 3, 2, 1) + F.avg_pool1d(y, 2, ceil_mode=True),
    "linear": lambda y, w: F.linear(y.mT, w["m"], w["v"]) @ w["m"],
    "permutations": lambda y, w: y.movedim(1, 2).permute(2, 0, 1).swapaxes(0, 1).mT,
    "norms": lambda y, w: F.group_norm(y, 2, w["v"]) + F.instance_norm(y, bias=w["v"]),
    "frame norms": lambda y, w: F.rms_norm(F.layer_norm(y.mT, (6,), w["v"], w["v"]), (6,), w["v"]),
    "batch norm": lambda y, w: F.batch_norm(y, w["v"], 2 * w["v"]),
    "layer norm spelled out": layer_norm,
    "with var": lambda y, w: (y - y.mean(1, True)) * (y.var(1, False, True) + 1e-3).rsqrt(),
    "rms norm spelled out": lambda y, w: y * torch.rsqrt(y.pow(2).mean(1, keepdim=True) + 1e-6),
    "mean norm": lambda y, w: (y - y.mean(2, keepdim=True)) / (y.std(2, keepdim=True) + 1e-3),
    "sum over length": lambda y, w: y.sum(-1) / y.shape[-1] + y.var(-1),
    "std_mean": lambda y, w: torch.hstack(torch.std_mean(y, -1, correction=0)[::-1]),
    "squeeze-excite": lambda y, w: F.adaptive_avg_pool1d(y, 1).sigmoid().expand_as(y) * y,
    "context": lambda y, w: torch.cat([y, y.mean(2, True).repeat(1, 1, y.shape[2])], 1),
    "attentive": attentive,
    "positions": lambda y, w: y + w["pe"][..., : y.shape[-1]],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_op_gives_pytorchs_values_for_each_item_alone(name, device, runtime, tmp_path):
    torch.manual_seed(0)
    module, x = Lambda(FUNCTIONS[name]).eval(), torch.randn(3, 3, 26)
    model = convert(module, x[:1, :, :17], runtime=runtime)
    items = [x[0], x[1, :, :11], x[2, :, :12]]
    expected = [module(item[None])[0] for item in items]
    assert_same(model(items), expected)
    model.save(tmp_path)
    assert_same(dw.load(tmp_path / "model.yaml", runtime=runtime)(x), module(x))
    expected = module.to(device)(x.to(device))
    assert_same(ours(accelerate(module, runtime), x.to(device)), expected)


class Spectrogram(nn.Module):
    def __init__(self, arrange, finish, keeps_axes):
        super().__init__()
        self.arrange, self.finish, self.keeps_axes = arrange, finish, keeps_axes
        self.conv = nn.Conv2d(1, 4, (3, 2), (2, 1), (1, 0))
        self.linears = nn.ModuleDict({str(n): nn.Linear(n, 5) for n in (4, 16, 28)})

    def forward(self, x):
        y = self.finish(F.max_pool2d(self.conv(self.arrange(x)), (1, 1)))
        return y if y.ndim == 4 and self.keeps_axes else self.linears[str(y.shape[-1])](y)


@pytest.mark.parametrize(
    ("shape", "axis", "arrange", "finish"),
    [
        ((2, 31, 8), 1, lambda x: x[:, None], lambda y: y.transpose(1, 2).flatten(2)),
        ((2, 31, 8), 1, lambda x: x[:, None], lambda y: y.permute(0, 2, 3, 1).flatten(2)),
        ((2, 31, 8), -2, lambda x: x.mT[:, None], lambda y: y.flatten(1, 2).mT),
        ((2, 8, 31), -1, lambda x: x[:, None], lambda y: y.mean(-1).flatten(1)),
        ((2, 8, 31), 2, lambda x: x.mT[:, None], lambda y: y.mean((2, 3))),
        ((2, 1, 8, 31), 3, lambda x: x, lambda y: F.pad(y, (1, 0, 0, 2), "reflect")),
        ((2, 1, 31, 8), 2, lambda x: x, lambda y: y.permute(0, 2, 3, 1)),
        ((2, 1, 31, 8), None, lambda x: x, lambda y: y * y.mean((2, 3), keepdim=True)),
    ],
)
def test_time_is_followed_through_two_axes(shape, axis, arrange, finish, runtime, tmp_path):
    torch.manual_seed(0)
    module = Spectrogram(arrange, finish, keeps_axes=axis != 2).eval()
    convert(module, torch.randn(shape), axis).save(tmp_path)
    x = torch.randn([{31: 44, 2: 3}.get(size, size) for size in shape])
    assert_same(dw.load(tmp_path / "model.yaml", runtime=runtime)(x), module(x))


def upstream(name):
    """A module, its time axis, and how its items are made from ours, and ours from its results."""
    if name.startswith("wespeaker"):
        return ZOO["wespeaker"]()[0], 1, lambda x: x, lambda y: y
    module = copy.deepcopy(USUAL[name].part).float()
    if name.endswith("decoder"):
        return module, 2, lambda x: x.mT, lambda y: y[:, 0]
    if name.endswith("encoder"):
        return module, 2, lambda x: x[:, None], lambda y: y.mT
    return module, 1, lambda x: x, lambda y: y


@pytest.mark.parametrize(
    "name", ["dac-decoder", "hifigan", "wespeaker-resnet34-embedding", "mimi-encoder"]
)
def test_a_network_becomes_the_shipped_model(name, runtime, tmp_path):
    network, (module, axis, given, taken) = USUAL[name], upstream(name)
    if name.startswith("wespeaker"):
        shipped = dw.load(name, module.state_dict(), runtime=runtime, params=network.params)
    else:
        shipped = network.load(tmp_path, runtime)
    lengths = list(network.lengths)
    x = torch.from_numpy(np.stack([network.item(lengths[0], seed) for seed in range(4)])).float()
    model = convert(module, given(x), axis, runtime)
    (found, counts), expected = model(given(x), lengths), shipped(x, lengths)
    assert_same((taken(found), counts), expected)

    def steps(each):
        return Counter((type(n.op), n.epilogue) for n in each.dense_call().program.graph.nodes)

    assert steps(model) == steps(shipped)


def test_a_converted_model_streams_and_is_audited(runtime):
    module, *_ = upstream("mimi-decoder")
    x = torch.randn(1, 24, 9)
    model = convert(module, x, runtime=runtime)
    stream = model.stream()
    parts = [stream.push(x[0, :, :4]), stream.push(x[0, :, 4:]), stream.flush()]
    assert_same(torch.cat(parts, -1), module(x)[0])
    assert "layers.2.conv" in str(dw.audit(model, batch=2, length=9))


def test_saved_it_runs_from_the_command_line_without_pytorch(tmp_path):
    module, *_ = upstream("dac-decoder")
    x = torch.randn(1, 64, 7)
    convert(module, x).save(tmp_path / "dac")
    np.save(tmp_path / "x.npy", x[0].numpy())
    program = "import sys; sys.modules['torch'] = None; from dnnwrap.cli import main; main()"
    command = ["run", "dac/model.yaml", "x.npy", "-o", "y.npy", "--device", "cpu"]
    subprocess.run([sys.executable, "-c", program, *command], check=True, cwd=tmp_path)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), module(x)[0])


def test_several_results_are_a_dict_and_halves_stay_halves(runtime):
    def outputs(y, w):
        return {"frames": y, "pooled": (y.mean(-1), None, torch.zeros(()))}

    module, x = seeded(Lambda(outputs)).half(), torch.randn(2, 3, 9).half()
    expected = {"frames": module(x)["frames"], "pooled_0": module(x)["pooled"][0]}
    found = convert(module, x, runtime=runtime)(x)
    assert list(found) == list(expected)
    assert_same(found, expected, torch.float16)


def writes_a_part(y, w):
    y[:, :2] = 0
    return y


REFUSED = {
    r"aten::cumsum at .*test_convert.py:\d+: dnnwrap lacks": lambda y, w: y.cumsum(-1),
    r"aten::view at .*splits time": lambda y, w: y.view(len(y), 2, 3, -1),
    r"aten::mean at .*not over time alone": lambda y, w: y - y.mean(),
    r"aten::cat at .*not the channels": lambda y, w: torch.cat([y, y], 2),
    r"aten::slice at .*depends on the length": lambda y, w: y[..., : y.shape[-1] // 2],
    r"aten::mul at .*only within a pooling": lambda y, w: y.softmax(-1) * 2,
    r"aten::matmul at .*weights depend on the input": lambda y, w: y @ y.mT,
    r"aten::fill_ at .*writes to a tensor": writes_a_part,
    r"aten::permute at .*batch first": lambda y, w: y.permute(2, 0, 1),
    r"branches on the length, at .*test_convert": lambda y, w: -y if y.shape[-1] > 480_000 else y,
    r"branches on the length": lambda y, w: y if y.shape[-1] > 8 else -y,
    r"no length but 20": lambda y, w: F.linear(y, w["wide"]),
    r"cannot be traced, in __bool__ at .*test_convert": lambda y, w: y if y.sum() > 0 else -y,
    r"random numbers": lambda y, w: y * random.random(),
    r"none of its results depends": lambda y, w: w["v"],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_it_cannot_convert_is_named(message):
    with pytest.raises(dw.InputError, match=message):
        convert(Lambda(REFUSED[message]).eval(), torch.ones(2, 3, 20))


@pytest.mark.parametrize(
    ("example", "axis", "message"),
    [
        (np.ones((2, 3, 9)), -1, "one tensor .* not ndarray"),
        (torch.ones(2, 3, 9).double(), -1, "not torch.float64"),
        (torch.ones(9), -1, "Give a batch"),
        (torch.ones(2, 3, 9), 0, "The batch comes first"),
        (torch.ones(2, 3, 9, 9), -1, "time_axis=None"),
        (torch.ones(2, 3, 1), -1, "several steps of time"),
        (torch.ones(2, 3, 9), 1, "no length but 3"),
        (torch.ones(2, 4, 9), -1, "conv1d"),
    ],
)
def test_a_bad_example_is_named(example, axis, message):
    with pytest.raises(dw.InputError, match=message):
        convert(nn.Conv1d(3, 2, 1).eval(), example, axis)


def test_training_mode_and_hooks_are_refused():
    module, x = nn.Sequential(nn.Conv1d(3, 2, 1)), torch.ones(2, 3, 9)
    with pytest.raises(dw.InputError, match=r"training mode.*Call eval\(\)"):
        convert(module, x)
    module.eval()[0].register_forward_hook(print)
    with pytest.raises(dw.InputError, match="0 has a hook"):
        convert(module, x)
