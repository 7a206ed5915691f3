"""A saved model loads as the one that was saved."""

import errno
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.base import dtypes
from dnnwrap.importers.weights import random_state
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.interface import Interface
from dnnwrap.nn.layers.activations import LeakyReLU, Scale, Snake
from dnnwrap.nn.layers.branches import Combine, Concat, Slice, StatsPool
from dnnwrap.nn.layers.formula import Formula
from dnnwrap.nn.layers.frames import Activation, Flatten, Normalize, Positions
from dnnwrap.nn.layers.padding import Resize
from dnnwrap.nn.model import Model, Origin
from dnnwrap.nn.topology import JoinNode, Keep, Recall, ResidualNode
from tests.networks import NARROW, RandomNetwork
from tests.reference import normal

CPU, F32 = dw.Runtime("cpu"), dtypes.FLOAT32
SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
NAMES = {"N": "batch", "H": "time", "W": "freq", "C": "channels"}


def spec(name, axes, **sizes):
    return IOSpec(name, axes, tuple(NAMES[axis] for axis in axes), **sizes)


def wired(source, layers, order=None, **results):
    """Each result is given by its axes."""
    specs = tuple(spec(name, axes) for name, axes in (results or {"output": "NCH"}).items())
    parts = Interface(source, specs, None), layers, list(layers) if order is None else order
    model = Model("wired", *parts, F32, CPU, Origin("random", []))
    model.load_state_dict(random_state(model.weights()))
    return model


def example(model, length=64):
    source = model.interface.source
    dims = source.dims_of(Shape(2, length, source.columns or 40, source.channels or 1))
    return normal(np.random.default_rng(0), dims, "float32") / 8


def steps(model):
    nodes = model.dense_call().program.graph.nodes
    return [(node.op, node.epilogue, node.labels, node.epilogue_labels) for node in nodes]


def round_trip(model, folder, length=64, has_same_steps=True, **options):
    model.save(folder)
    loaded = dw.load(folder / "model.yaml", runtime=CPU, **options)
    x = example(model, length)
    found, expected = (y if isinstance(y, dict) else {"": y} for y in (loaded(x), model(x)))
    assert list(found) == list(expected)
    for name, y in expected.items():
        assert np.isfinite(y.astype(np.float32)).all()
        np.testing.assert_array_equal(found[name], y, strict=True)
    assert not has_same_steps or steps(loaded) == steps(model)
    return loaded


def same_weights(one, other):
    first, second = one.state_dict(), other.state_dict()
    assert list(first) == list(second)
    for key, values in first.items():
        np.testing.assert_array_equal(second[key], values, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("summary", dw.list_models(), ids=lambda each: each.name)
def test_shipped_models(tmp_path, summary):
    params = NARROW.get(summary.name) or {"width": 16}
    dtype = ("float32", "float16", "bfloat16")[len(summary.name) % 3]
    model = dw.load(summary.name, "random", dtype, CPU, params=params)
    loaded = round_trip(model, tmp_path, 2000 if model.interface.source.axes == "NH" else 64)
    assert loaded.interface == model.interface
    same_weights(loaded, model)


@pytest.mark.parametrize("seed", range(20))
def test_random_networks(tmp_path, seed):
    model = RandomNetwork(seed, tmp_path, seed % 2 == 0, "float32", (3, 8)).load(CPU)
    round_trip(pickle.loads(pickle.dumps(model)), tmp_path / "saved", 200)


def gated():
    layers = {
        "net.0": dw.Conv1d(4, 6, 3, padding=1, activation="relu"),
        "mean_pool 1": StatsPool(["mean"], F32),
        "net.1": dw.Conv1d(6, 6, 1, bias=False),
        "gate": Formula("sigmoid(x) * y + shift", 6, F32),
        "add 7": Combine("add", F32),
    }
    order = ["net.0", Keep(1), "mean_pool 1", "net.1", Keep(2), JoinNode("gate", (2, 1)), Keep(3)]
    return wired(spec("input", "NCH", channels=4), layers, [*order, JoinNode("add 7", (1, 3))])


def test_the_text(tmp_path):
    round_trip(gated(), tmp_path)
    assert (tmp_path / "model.yaml").read_text().splitlines() == [
        "# Saved by dnnwrap.",
        "format: 1",
        "description: wired",
        "weights: model.safetensors",
        "input: {axes: [channels, time], channels: 4}",
        "output: {axes: [channels, time]}",
        "layers:",
        "  - {type: conv1d, name: net.0, out_channels: 6, kernel_size: 3, padding: 1, "
        "activation: relu, output: t1}",
        "  - {type: mean_pool}",
        "  - {type: conv1d, name: net.1, out_channels: 6, kernel_size: 1, bias: false}",
        "  - {type: formula, name: gate, formula: sigmoid(x) * y + shift, inputs: [previous, t1]}",
        "  - {type: add, name: add 7, inputs: [t1, previous]}",
    ]


def test_the_command_line_runs_it_in_its_dtype_without_pytorch(tmp_path):
    gated().save(tmp_path / "full")
    model = dw.load(tmp_path / "full" / "model.yaml", dtype="float16", runtime=CPU)
    model.save(tmp_path / "half")
    x = example(model)
    np.save(tmp_path / "x.npy", x[0])
    script = "import sys; sys.modules['torch'] = None; from dnnwrap.cli import main; main()"
    arguments = ["run", "half/model.yaml", "x.npy", "-o", "y.npy", "--device=cpu"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), model(x[:1])[0], strict=True)
    assert dw.load(tmp_path / "half" / "model.yaml", dtype="float32", runtime=CPU).dtype == F32


@pytest.mark.parametrize("other", ["IOWH", "IOHW"])
def test_layers_of_two_dimensions(tmp_path, other):
    layers = {
        "normalize": Normalize("W", 12, F32),
        "pad": Resize([(2, -1, 4), (-1, 3, 1)], "reflect", F32),
        "conv": dw.Conv2d(1, 4, (3, 2), (2, 1), ((1, 0), 2), (1, 2), weight_layout="OIWH"),
        "norm": dw.BatchNorm2d(4, 1e-3, affine=False),
        "up": dw.ConvTranspose2d(4, 4, (2, 3), (2, 3), (0, 1), (1, 2), 2, weight_layout=other),
        "linear": dw.Linear(4, 8),
        "along": dw.Conv1d(8, 8, 3, padding=(2, 0), padding_mode="replicate"),
        "glu": dw.GLU(),
        "crop": Resize([(-1, -1, 1), (0, -2, 1)], "zeros", F32),
        "max": dw.MaxPool2d((3, 2), 1, (1, 0), ceil_mode=True),
        "average": dw.AvgPool2d((1, 3), padding=(0, 1), count_include_pad=False),
        "group": dw.GroupNorm(2, 4, bias=False),
        "layer": dw.LayerNorm(4, elementwise_affine=False),
        "prelu": dw.PReLU(),
    }
    round_trip(wired(spec("input", "NCWH", channels=1, columns=12), layers, y="NCWH"), tmp_path)
    assert ("kernel_axes" in (tmp_path / "model.yaml").read_text()) == (other == "IOWH")


def test_one_frequency_or_none(tmp_path):
    layers = {
        "all": dw.Conv2d(1, 4, (1, 5)),
        "up": dw.ConvTranspose1d(4, 4, 4, 2, 1),
        "normalize": Normalize("C", 4, F32),
        "flatten": Flatten(1, F32),
        "plane": dw.Conv2d(4, 4, (3, 1), padding=(1, 0)),
        "both": Concat(F32),
        "rms": dw.RMSNorm(8),
        "snake": Snake(1, True, True, F32),
        "scale": Scale("gamma", 1, F32),
        "nothing": Resize([(0, 0, 1)] * 2, "replicate", F32),
        "positions": Positions(200, 8, F32),
    }
    order = [*list(layers)[:3], Keep(1), "flatten", "plane", Keep(2), JoinNode("both", (1, 2))]
    model = wired(spec("input", "NWH", columns=5), layers, [*order, *list(layers)[6:]])
    round_trip(model, tmp_path)


def test_wiring(tmp_path):
    layers = {
        "conv": dw.Conv1d(4, 4, 1),
        "leaky": LeakyReLU(1e-5, F32),
        "pool": StatsPool(["mean", "std"], F32, eps=1e-9),
        "first": Slice(0, 1, F32),
        "tanh": Activation("tanh", F32),
    }
    order = [Keep("raw"), "conv", Keep(1), "tanh", "conv", Keep(2), JoinNode("pool", (1, 2))]
    order += [Keep("7"), "first", Keep("score"), Recall(1)]
    order += [ResidualNode("block", ["leaky", Keep("t1"), Recall(2)], [Recall("t1")], "relu")]
    order += [ResidualNode("conv", [], ["conv"], None), Keep("same")]
    results = {"raw": "NHC", "7": "NCH", "score": "N", "t1": "NCH", "same": "NHC", "last": "NCHW"}
    source = spec("input", "NCH", channels=4)
    round_trip(wired(source, layers, order, **results), tmp_path)
    round_trip(wired(source, layers, order, t1="NCH"), tmp_path)
    model = wired(source, layers, order, t1="NCH")
    x = example(model)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), model(x))
    round_trip(wired(source, {}), tmp_path, has_same_steps=False)


def test_names_stay_text(tmp_path):
    names = ["0", "007", "1.0", "1e3", "null", "True", "no", "$x", "a${b}$", "a: b #c", " a ", "-"]
    names += ["'\"\\", "[{,}]", "*&!%@`", "é\n\t\x85\u2028\xa0😀", "input", "a.", "formula 20"]
    layers = {name: Scale("$key" if name == "no" else "1", 2, F32) for name in names}
    layers |= {name: Formula("x + w", 2, F32) for name in ("formula 19", "other")}
    model = wired(spec("input", "NCH", channels=2), layers)
    same_weights(round_trip(model, tmp_path), model)


def test_a_deep_network_of_single_ops_fits(tmp_path):
    layers, order = {}, []
    for block in range(50):  # as ResNet-152 has
        order.append(Keep(block))
        for name in (f"layer.{block}.{number}" for number in range(3)):
            own = dw.Conv2d(2, 2, 1), dw.BatchNorm2d(2), Activation("tanh", F32)
            named = {f"{name}.{kind}": each for kind, each in zip("cba", own, strict=True)}
            layers, order = layers | named, [*order, *named]
        layers[f"add {block}"] = Combine("add", F32)
        order += [Keep(-1), JoinNode(f"add {block}", (-1, block))]
    source = IOSpec("input", "NHWC", ("batch", "height", "width", "channels"), 2)
    round_trip(wired(source, layers, order, output="NCHW"), tmp_path, 4)


@pytest.mark.parametrize("name", ["wenet-conv2d4", "whisper-tiny", "wav2vec2-base"])
@pytest.mark.parametrize("way", ["from_audio", "features"])
def test_models_of_audio(tmp_path, name, way):
    model = getattr(dw.load(name, "random", "float16", CPU, params={"width": 8}), way)(8000)
    loaded = round_trip(model, tmp_path, 4000, has_same_steps=way == "from_audio")
    np.testing.assert_array_equal(dw.run(loaded, SPEECH), dw.run(model, SPEECH))


def test_an_optional_layer_that_is_there_is_kept(tmp_path):
    state = dw.load("wenet-conv2d4", "random", runtime=CPU, params={"width": 8}).state_dict()
    state |= {"global_cmvn.mean": np.full(80, 2.0), "global_cmvn.istd": np.full(80, 3.0)}
    model = dw.load("wenet-conv2d4", state, runtime=CPU, params={"width": 8})
    assert "global_cmvn.mean" in round_trip(model, tmp_path).state_dict()


def test_a_weight_that_was_float64_rounds_as_it_did(tmp_path):
    wired(spec("input", "NCH", channels=1), {"a": dw.Linear(1, 1, False)}).save(tmp_path)
    state = {"a.weight": np.float64([[1 + 2**-11 + 2**-40]])}
    loaded = round_trip(dw.load(tmp_path / "model.yaml", state, "float16", CPU), tmp_path)
    assert loaded.state_dict()["a.weight"] == 1 + 2**-10


def test_activations_in_cpp_need_trust(tmp_path, host_compiler):
    source = 'template <typename T>\nT elu(T x, T a) { return a * x; }  // "$5"'
    layers = {"own": Activation(dw.elementwise(source, a=0.1), F32), "b": Activation("elu", F32)}
    round_trip(wired(spec("input", "NCH", channels=1), layers), tmp_path, trust_source=True)
    with pytest.raises(dw.InputError, match="trust_source"):
        dw.load(tmp_path / "model.yaml")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({str(n): LeakyReLU(0.1, F32) for n in range(1001)}, "would not load.*over 1000 layers"),
        ({"a" * 257: LeakyReLU(0.1, F32)}, "longer than 256 characters"),
        ({"a": dw.Conv2d(1, 1, 3, padding=1)}, "layer 'a': it works across frequencies"),
        ({"a": dw.Sequential(dw.Conv1d(1, 1, 1))}, "no type for a Sequential"),
    ],
)
def test_what_a_file_cannot_hold_writes_nothing(tmp_path, layers, message):
    with pytest.raises(dw.InputError, match=message):
        wired(spec("input", "NCH", channels=1), layers).save(tmp_path / "new")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.yaml", "model.safetensors"])
def test_the_files_of_others_are_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(dw.InputError, match="not from an earlier save"):
        gated().save(tmp_path)
    with pytest.raises(dw.InputError, match="cannot write to"):
        gated().save(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["saved", "decoder.onnx"])
def test_load_takes_the_folder_of_a_save(tmp_path, name):
    model = dw.load("conformer-conv", "random", params={"width": 8}, device="cpu")
    model.save(tmp_path / name)
    x = np.random.default_rng(0).standard_normal((1, 9, 8), np.float32)
    assert np.allclose(dw.load(tmp_path / name, device="cpu")(x), model(x), atol=1e-5)
    with pytest.raises(dw.InputError, match=r"model\.yaml: No such file"):
        dw.load(tmp_path)


def test_a_failed_write_leaves_the_earlier_save(tmp_path, monkeypatch):
    gated().save(tmp_path)
    before, opened, real = {path: path.read_bytes() for path in tmp_path.iterdir()}, [], Path.open

    def full_at_the_second(path, mode="r", *rest, **others):
        opened.extend([path] * (mode == "xb"))
        if mode == "xb" and len(opened) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *rest, **others)

    monkeypatch.setattr(Path, "open", full_at_the_second)
    with pytest.raises(dw.InputError, match="No space left"):
        wired(spec("input", "NCH", channels=1), {"a": dw.Linear(1, 1)}).save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
