"""ONNX files as a whole: their parts, their external data, and what may be wrong with them."""

import os
import pickle
import re
import shlex
import sys

import numpy as np
import onnx
import pytest

import dnnwrap as dw
from tests.onnx_files import alone, normal, parsed, session, written
from tests.reference import assert_close

PLAIN = "a = Conv<pads=[1, 1]>(x, k, v); b = Relu(a); y = ConvTranspose<strides=[2]>(b, k4)"
# An encoder, an op that we lack, and a larger decoder that has a second input at its end.
MIXED = (
    "a = Relu(x); b = Conv(a, k); d = CumSum(b, 2); e = Tanh(d); f = Conv<pads=[1, 1]>(e, k); "
    "g0 = Add(f, e); h = ConvTranspose<strides=[2]>(g0, k4); i = Relu(h); y = Mul(i, gain)"
)


def test_it_is_an_ordinary_model(runtime, tmp_path):
    path, x = written(tmp_path, PLAIN).rename(tmp_path / "G.ONNX"), normal(2, 6, 20)
    model, expected = dw.load(str(path), runtime=runtime), alone(path, [x[0], x[1, :, :7]])
    x[1, :, 7:] = np.nan
    y, lengths = pickle.loads(pickle.dumps(model))(x, [20, 7])
    assert lengths == [42, 16]
    assert_close(y[1], np.pad(expected[1], [(0, 0), (0, 26)]))
    stream = model.stream()
    parts = [stream.push(x[0, :, :3]), stream.push(x[0, :, 3:]), stream.flush()]
    assert_close(np.concatenate(parts, -1), expected[0])
    assert dw.audit(path, 2, 20).worst.output_bytes == 2 * 6 * 42 * 4


def test_the_error_names_what_we_lack_and_the_parts_that_run(tmp_path):
    path = written(tmp_path, MIXED, "float[N, 6, T] x, float[1] gain")
    with pytest.raises(dw.InputError) as caught:
        dw.load(path)
    first, _, *parts = str(caught.value).splitlines()
    assert re.search(r"2 inputs \('x', 'gain'\).* lacks these of its ops: CumSum\.$", first)
    assert parts == [
        "  --input-tensor d --output-tensor i  # 2 convolutions with 252 weights",
        "  --input-tensor x --output-tensor b  # 1 convolution with 108 weights",
    ]
    whole = parsed(MIXED, "float[N, 6, T] x, float[1] gain", "d, i").SerializeToString()
    d, i = session(whole).run(None, {"x": normal(2, 6, 9), "gain": normal(1)})
    assert_close(dw.load(path, inputs=["d"], outputs="i", device="cpu")(d), i)
    with pytest.raises(dw.InputError, match="also needs the tensor 'gain'"):
        dw.load(path, inputs="d")
    with pytest.raises(dw.InputError, match="also needs the tensor 'e'"):
        dw.load(path, inputs="f", outputs="i")


def renamed(model, names):
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return model


def test_tensors_names_stay_text(tmp_path):
    names = {"d": "$(date) 'd'", "f": "../f", "i": "/dec/i:0 #"}
    model = renamed(parsed(MIXED, "float[N, 6, T] x, float[1] gain"), names)
    onnx.save(model, path := tmp_path / "g.onnx")
    with pytest.raises(dw.InputError) as caught:
        dw.load(path)
    flags = shlex.split(str(caught.value).splitlines()[2], comments=True)
    assert flags == ["--input-tensor", names["d"], "--output-tensor", names["i"]]

    part = dw.load(path, inputs=names["d"], outputs=[names["i"], names["f"]], device="cpu")
    part.save(tmp_path / "saved")
    np.save(tmp_path / "x.npy", normal(6, 9))
    saved = dw.load(tmp_path / "saved" / "model.yaml", device="cpu")
    assert list(dw.run(saved, tmp_path / "x.npy")) == [names["i"], names["f"]]
    dw.run_corpus(saved, [tmp_path / "x.npy"], tmp_path / "out")
    assert list(np.load(tmp_path / "out" / "x.npz")) == ["%2Fdec%2Fi%3A0%20%23", "..%2Ff"]


def test_a_cut_follows_the_declared_shape_of_a_reshape(tmp_path):
    text = "s = Shape(x); a = CumSum(x, 2); b = Conv<pads=[1, 1]>(a, k); y = Reshape(b, s)"
    model = parsed(text, outputs="float[N, 6, T] y")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, ["N", 6, "T"]))
    onnx.save(model, path := tmp_path / "g.onnx")
    x = normal(6, 9)
    assert_close(dw.load(path, inputs="a", device="cpu")([x.cumsum(1)])[0], alone(path, [x])[0])


def test_nodes_may_be_in_any_order_and_a_constant_output_is_left_out(tmp_path):
    text = "y = Relu(a); zero = Identity(0.0); a = Conv(x, k)"
    path, x = written(tmp_path, text, outputs="zero, y"), normal(6, 9)
    assert_close(dw.load(path, device="cpu")([x])[0], alone(path, [x])[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": ["a", "b"]}, "names 2 tensors, but a model has one input"),
        ({"inputs": "k"}, "'k', which is a constant"),
        ({"outputs": ["yy"]}, "'yy', but it has no such tensor"),
        ({"outputs": 3}, "must be a list of tensors' names"),
        ({"inputs": "b", "outputs": "a"}, "'a' does not depend on 'b'"),
        ({"weights": "random"}, "takes no weights"),
        ({"params": {"width": 2}}, "takes no params"),
    ],
)
def test_a_bad_argument_is_named(arguments, message, tmp_path):
    with pytest.raises(dw.InputError, match=message):
        dw.load(written(tmp_path, PLAIN), **arguments)


def test_a_model_file_cannot_be_cut():
    with pytest.raises(dw.InputError, match="not an ONNX file, so it takes no outputs"):
        dw.load("wenet-conv2d4", "random", outputs=["y"])


def test_without_the_extra_the_error_says_how_to_get_it(monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith("dnnwrap.importers.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setattr(dw.importers, "onnx", None, raising=False)
    with pytest.raises(dw.InputError, match=r"pip install 'dnnwrap\[onnx\]'"):
        dw.load(tmp_path / "g.onnx")


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path, options = tmp_path / "model" / "g.onnx", {"location": "g.data", "size_threshold": 0}
    onnx.save(parsed(PLAIN), path, save_as_external_data=True, **options)
    return path


def test_external_data_is_found_from_any_folder(external, monkeypatch):
    expected = alone(external, [x := normal(6, 9)])[0]
    for folder, name in ((external.parent, "g.onnx"), (external.parents[1], "model/g.onnx")):
        monkeypatch.chdir(folder)
        assert_close(dw.load(name, device="cpu")([x])[0], expected)


@pytest.mark.parametrize("fault", ["missing", "cut", "above", "absolute", "link", "pipe"])
def test_external_data_is_a_whole_file_in_the_models_folder(fault, external):
    data, outside = external.with_name("g.data"), external.parents[1] / "g.data"
    data.rename(outside)
    if fault in ("above", "absolute"):
        model = onnx.load(external, load_external_data=False)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = "../g.data" if fault == "above" else str(outside)
        external.write_bytes(model.SerializeToString())
    elif fault == "link":
        data.symlink_to(outside)
    elif fault == "pipe":
        os.mkfifo(data)
    elif fault == "cut":
        data.write_bytes(outside.read_bytes()[:-4])
    with pytest.raises(dw.InputError, match=r"g\.data', which must be a whole file in the model's"):
        dw.load(external)


def with_dims(*dims):
    model = parsed(PLAIN)
    model.graph.initializer[0].dims[:] = dims
    return model.SerializeToString()


def of_text(text, **options):
    return parsed(text, **options).SerializeToString()


DOUBLING = "; ".join(f"t{n + 1} = Concat<axis=0>(t{n}, t{n})" for n in range(60))
CHAIN = "; ".join(f"t{n + 1} = Neg(t{n})" for n in range(4200))
BAD = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "is not an ONNX model": b"format: 1\nlayers: []\n",
    "has a cycle: the (Add|Relu)": of_text("a = Add(x, y); y = Relu(a)"),
    "nothing gives its tensor 'z'": of_text("y = Add(x, z)"),
    "two tensors named 'y'": of_text("y = Neg(x); y = Abs(x)"),
    r"tensor 'k', of shape \(6, 6, 2\), has data that does not fit": with_dims(6, 6, 2),
    "has no type or shape": with_dims(6, 6, -3),
    "over the limit": with_dims(6, 6, 2**40),
    "opset 10": of_text(PLAIN, opset=10),
    "opset 999": of_text(PLAIN, opset=999),
    "'x' is int64": of_text("y = Neg(x)", x="int64[N, T] x"),
    "'x' has 5 axes": of_text("y = Neg(x)", x="float[N, 1, 2, 3, T] x"),
    "constant of 10000000000 values": of_text(
        "w = ConstantOfShape([100000, 100000]); y = Add(x, w)"
    ),
    "constant of 6000000000000 values": of_text("w = Tile(v, [1000000000000]); y = Add(x, w)"),
    "the Range .* constant of": of_text("w = Range(0.0, 1.0e12, 1.0); y = Add(x, w)"),
    "the Concat .* constant of": of_text(f"t0 = Neg(v); {DOUBLING}; y = Add(x, t60)"),
    "the Tile .* constant of": of_text("w = Tile(c, [1000000000, 0]); y = Add(x, w)"),
    "a frame has": of_text(f"t0 = Neg(x); {DOUBLING.replace('=0', '=1')}; y = Neg(t60)"),
    "more sizes": of_text(f"s = Shape(x); t0 = Tile(s, [21]); {CHAIN}; y = Reshape(x, t4200)"),
    "4202 layers, over the limit": of_text(f"t0 = Neg(x); {CHAIN}; y = Neg(t4200)"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named_with_its_fault(message, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(BAD[message])
    with pytest.raises(dw.InputError, match=rf"bad\.onnx.*{message}"):
        dw.load(tmp_path / "bad.onnx")


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    content = of_text("y = Mul(x, c)")
    for length in range(1, len(content)):
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        with pytest.raises(dw.InputError, match="truncated"):
            dw.load(tmp_path / "cut.onnx")


def test_a_changed_byte_gives_a_model_or_our_own_error(tmp_path):
    text = "s = Shape(x); a = Reshape(x, s); b = Pad(a, [0, 0, 1, 0, 0, 1]); d = Mul(b, c); "
    content = of_text(text + "e = Abs(d); y = MaxPool<kernel_shape=[2], strides=[2]>(e)")
    rng, refused = np.random.default_rng(0), 0
    for _ in range(400):
        changed = bytearray(content)
        changed[rng.integers(len(content))] = rng.choice([0, 1, 127, rng.integers(256)])
        (tmp_path / "g.onnx").write_bytes(changed)
        try:
            dw.load(tmp_path / "g.onnx", device="cpu")
        except dw.InputError:
            refused += 1
    assert 100 < refused < 400
