"""Pickles and deep copies of layers and models."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference, sources
from tests.reference import assert_close, normal

ROOT = Path(__file__).parents[2]
IMAGE, LINE = (2, 4, 7, 6), (2, 4, 9)
LAYERS = {
    "Conv2d": (
        lambda **k: dw.Conv2d(
            4, 6, [3, 2], np.int64(2), ((1, 0), 1), groups=2, weight_layout="HWIO", **k
        ),
        IMAGE,
    ),
    "Conv1d": (lambda **k: dw.Conv1d(9, 2, 3, bias=False, layout="NLC", **k), LINE),
    "Linear": (lambda **k: dw.Linear(9, 3, activation="gelu", **k), LINE),
    "BatchNorm1d": (lambda **k: dw.BatchNorm1d(4, np.float32(0.25), affine=False, **k), LINE),
    "BatchNorm2d": (lambda **k: dw.BatchNorm2d(6, layout="NHWC", **k), IMAGE),
    "GroupNorm": (lambda **k: dw.GroupNorm(2, 4, 0.5, **k), IMAGE),
    "LayerNorm": (lambda **k: dw.LayerNorm([9], bias=False, **k), LINE),
    "GLU": (lambda **k: dw.GLU(1, **k), LINE),
    "MaxPool1d": (lambda **k: dw.MaxPool1d(2, ceil_mode=True, **k), LINE),
    "MaxPool2d": (lambda **k: dw.MaxPool2d(3, 2, 1, **k), IMAGE),
    "AvgPool1d": (lambda **k: dw.AvgPool1d(2, 1, 1, count_include_pad=False, **k), LINE),
    "AvgPool2d": (lambda **k: dw.AvgPool2d(3, 2, 1, True, divisor_override=2, **k), IMAGE),
    "ZeroPad1d": (lambda **k: dw.ZeroPad1d((1, 2), **k), LINE),
    "ZeroPad2d": (lambda **k: dw.ZeroPad2d([1, 0, 0, 2], **k), IMAGE),
    "ReflectionPad1d": (lambda **k: dw.ReflectionPad1d((1, 2), **k), LINE),
    "ReflectionPad2d": (lambda **k: dw.ReflectionPad2d(2, layout="NHWC", **k), IMAGE),
    "ReplicationPad1d": (lambda **k: dw.ReplicationPad1d(3, **k), LINE),
    "ReplicationPad2d": (lambda **k: dw.ReplicationPad2d([1, 0, 0, 2], **k), IMAGE),
    "ConvTranspose1d": (lambda **k: dw.ConvTranspose1d(4, 3, 4, 2, 1, 1, **k), LINE),
    "ConvTranspose2d": (lambda **k: dw.ConvTranspose2d(4, 6, 3, (2, 1), groups=2, **k), IMAGE),
    "PReLU": (lambda **k: dw.PReLU(4, **k), LINE),
    "RMSNorm": (lambda **k: dw.RMSNorm(9, **k), LINE),
    "Sequential": (
        lambda **k: dw.Sequential(dw.ZeroPad1d(1), dw.Conv1d(4, 4, 3, **k), dw.BatchNorm1d(4, **k)),
        LINE,
    ),
    "Residual": (
        lambda **k: dw.Residual(
            dw.Conv1d(4, 2, 3, padding="same", **k), dw.Conv1d(4, 2, 1, **k), activation="relu"
        ),
        LINE,
    ),
}


class PlainValuesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("dnnwrap.pickling", "rebuild")
        return super().find_class(module, name)


def unpickled(value):
    return PlainValuesOnly(io.BytesIO(pickle.dumps(value))).load()


def filled(layer):
    rng = np.random.default_rng(0)
    layer.load_state_dict({k: rng.uniform(0.1, 1, w.shape) for k, w in layer.weights().items()})
    return layer


def bits(layer):
    constants = {key: weight.constant for key, weight in layer.weights().items()}
    return {key: (each.data.tobytes(), each.precise.tobytes()) for key, each in constants.items()}


def test_every_public_layer_is_listed():
    public = [getattr(dw, name) for name in dw.__all__]
    assert {each.__name__ for each in public if hasattr(each, "io_specs")} == set(LAYERS)


@pytest.mark.parametrize("dtype", ["float32", np.float16, "bf16"])
@pytest.mark.parametrize("duplicate", [unpickled, copy.deepcopy])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_its_arguments_and_every_bit(runtime, name, duplicate, dtype):
    make, shape = LAYERS[name]
    layer, x = filled(make(dtype=dtype, runtime=runtime)), normal(np.random.default_rng(1), shape)
    cold, y = pickle.dumps(layer), layer(x)
    assert pickle.dumps(layer) == cold  # so it holds no plan
    twin = duplicate(layer)
    assert (repr(twin), bits(twin)) == (repr(layer), bits(layer))
    assert twin.runtime.settings == runtime.settings
    assert_close(twin(x), reference.f64(y), layer.dtype.name)


def test_a_folded_norm_is_still_folded_before_rounding(runtime):
    given = {"bias": False, "dtype": "float16", "runtime": runtime}
    block = dw.Sequential(dw.Conv1d(1, 1, 1, **given), dw.BatchNorm1d(1, eps=0, **given))
    norm = {"1.weight": [1e9], "1.running_mean": [0.0], "1.running_var": [1.0]}
    block.load_state_dict({k: np.array(v) for k, v in {"0.weight": [[[1e-9]]], **norm}.items()})
    assert unpickled(block)(np.float32([[[3]]])).item() == 3  # 1e-9 is zero in float16


def test_a_shared_layer_stays_shared_and_apart_from_the_original(runtime):
    conv = dw.Conv1d(1, 1, 1, bias=False, runtime=runtime)
    conv.load_state_dict({"weight": np.float32([[[2]]])})
    block, x = dw.Sequential(conv, conv), np.float32([[[1]]])
    for duplicate in (unpickled, copy.deepcopy):
        twin, inner = duplicate((block, conv))
        assert twin(x).item() == 4
        inner.load_state_dict({"weight": np.float32([[[3]]])})
        assert (twin(x).item(), block(x).item()) == (9, 4)


def test_a_layer_without_weights_whose_list_was_changed_afterwards():
    kernel = [3, 2]
    conv = dw.Conv2d(1, 1, kernel, dtype="half", accumulate=np.float16)
    kernel[0] = 5
    assert repr(unpickled(conv)) == repr(conv)
    with pytest.raises(dw.InputError, match="no weights yet"):
        unpickled(conv).state_dict()


@pytest.mark.parametrize(
    "name", ["wenet-conv2d4", "nemo-dw-striding", "whisper-tiny", "wav2vec2-base", "resnet18"]
)
def test_a_model_keeps_its_features_and_no_path(runtime, tmp_path, name):
    (tmp_path / "m.yaml").write_text(f"format: 1\nextends: {name}\nparams: {{width: 8}}")
    np.savez(tmp_path / "w.npz", **dw.load(tmp_path / "m.yaml", "random").state_dict())
    model = dw.load(tmp_path / "m.yaml", tmp_path / "w.npz", runtime=runtime)
    if name == "resnet18":
        np.save(path := tmp_path / "x.npy", normal(np.random.default_rng(0), (3, 33, 40)))
    else:
        path = ROOT / "examples" / "speech.wav"
    assert os.fsencode(tmp_path) not in pickle.dumps(model)
    (tmp_path / "m.yaml").unlink()
    twin = unpickled(unpickled(model))
    assert (repr(twin), bits(twin)) == (repr(model), bits(model))
    assert twin.origin.left_out == model.origin.left_out
    assert_close(dw.run(twin, path), dw.run(model, path))


def test_custom_activations(runtime, compiler):
    x = normal(np.random.default_rng(0), (1, 20, 80))
    model = dw.load(
        ROOT / "tests/stored/zipformer.yaml", "random", runtime=runtime, trust_source=True
    )
    assert_close(unpickled(model)(x), model(x))
    pool = dw.MaxPool1d(1, activation=dw.elementwise(sources.SWOOSH, slope=0.5), runtime=runtime)
    assert_close(unpickled(pool)(x), sources.swoosh(reference.f64(x), 0.5))


@pytest.mark.parametrize("value", [-0.0, 2**62 + 1, 0.1, float("nan"), float("inf"), True])
def test_a_functions_scalars_keep_their_bits(value):
    function = dw.elementwise(sources.AXPBY, b=value, a=2)
    assert unpickled(function).function == function.function


def test_equal_settings_share_a_runtime_for_as_long_as_it_is_open_and_used():
    own = dw.Runtime("cpu", max_plans=77)
    first, second = (unpickled(dw.GLU(runtime=own)) for _ in range(2))
    assert first.runtime is second.runtime is not own
    assert copy.deepcopy(dw.GLU(runtime=own)).runtime is own
    assert unpickled(dw.GLU()).runtime is dw.GLU().runtime
    assert unpickled(dw.GLU(device="cpu")).runtime is dw.GLU(device="cpu").runtime
    first.runtime.close()
    assert unpickled(first)(np.float32([4, 0])).item() == 2
    last = weakref.ref(unpickled(own))
    gc.collect()
    assert last() is None


def test_unpickling_opens_no_device():
    content = pickle.dumps(dw.GLU(device="cpu"), 0).replace(b"Vcpu", b"Vcuda:0")
    code = (
        "import pickle, sys; layer = pickle.load(sys.stdin.buffer); "
        "print(layer.runtime, [name for name in sys.modules if 'backends.cuda' in name])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], input=content, capture_output=True, cwd=ROOT
    )
    assert done.stdout.startswith(b"Runtime(device='cuda:0'") and done.stdout.endswith(b" []\n")


def test_a_later_format_and_a_subclass_are_refused():
    class Mine(dw.GLU):
        pass

    with pytest.raises(dw.InputError, match="Give it a __reduce__"):
        copy.deepcopy(Mine())
    with pytest.raises(dw.InputError, match=r"format 2.*Upgrade"):
        pickle.loads(pickle.dumps(dw.GLU(), 0).replace(b"(I1\n", b"(I2\n"))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_stream_is_refused(duplicate):
    stream = dw.load("wenet-conv2d4", "random", device="cpu", params={"width": 8}).stream()
    with pytest.raises(dw.InputError, match="Pickle the model"):
        duplicate(stream)


def test_a_stored_pickle_of_format_1_still_opens(host_compiler):
    """Never write this file again: a new format gets one of its own."""
    with (ROOT / "tests" / "stored" / "format-1.pickle").open("rb") as file:
        cases = PlainValuesOnly(file).load()
    later = ("AvgPool", "ConvTranspose", "ReflectionPad", "ReplicationPad", "PReLU", "RMSNorm")
    assert {name for name in LAYERS if not name.startswith(later)} < set(cases)
    for layer, x, y in cases.values():
        assert_close(layer(np.float32(x)), np.array(y), layer.dtype.name)
    fbank = dw.read_input(cases["frames"][0], ROOT / "examples" / "speech.wav")
    assert fbank.shape == (318, 4) and abs(fbank.mean()) < 1e-4
