"""A model's input and results in any order of axes, against the same model in the usual order."""

import pickle

import numpy as np
import pytest
import soundfile
import yaml
from typer.testing import CliRunner

import dnnwrap as dw
from dnnwrap.cli import app
from tests.conformance.test_lengths import least_arena
from tests.reference import assert_close, normal

CONV = {"type": "conv2d", "name": "conv", "kernel_size": 3, "padding": 1, "out_channels": 3}
ONE = CONV | {"out_channels": 1}
NAMES = {"t": "time", "f": "freq", "c": "channels", "h": "height", "w": "width"}


def written(folder, source, layers, result=None, **keys):
    sizes = {"freq": 6} if "f" in source else {"channels": 2} if "c" in source else {}
    file = {"format": 1, "input": {"axes": [NAMES[each] for each in source], **sizes}}
    if result is not None:
        file["output"] = {"axes": [NAMES[each] for each in result]}
    path = folder / f"{source}-{result}.yaml"
    path.write_text(yaml.safe_dump(file | {"layers": layers, "weights": "random"} | keys))
    return path


def moved(values, axes, wanted):
    """With any axes before these, and with those of size one added or dropped."""
    added = "".join(each for each in wanted if each not in axes)
    return np.einsum(f"...{axes}{added}->...{wanted}", values[(..., *[None] * len(added))])


def same(found, expected):
    assert found.shape == expected.shape
    assert_close(found, expected.astype(np.float64))


@pytest.mark.parametrize(
    ("source", "layers", "usual", "result"),
    [
        ("ft", [CONV], "ctf", "cft"),
        ("ctf", [CONV], "ctf", "tfc"),
        ("cft", [ONE], "ctf", "ft"),
        ("tf", [ONE], "ctf", "tf"),
        ("ft", [CONV, {"type": "flatten"}], "tc", "fct"),
        *(("cft", [CONV, {"type": "mean_pool"}], "c", each) for each in ("ct", "tc", "ctf")),
        ("ft", [ONE, {"type": "mean_pool"}], "c", ""),
    ],
)
def test_every_way_of_calling(runtime, device, tmp_path, source, layers, usual, result):
    plain = dw.load(written(tmp_path, "tf", layers), runtime=runtime)
    path = written(tmp_path, source, layers, result)
    model = pickle.loads(pickle.dumps(dw.load(path, runtime=runtime)))
    x = normal(np.random.default_rng(0), (3, 300, 6), "float32")
    given, expected = moved(x, "tf", source).copy(), moved(plain(x), usual, result)
    same(model(given), expected)
    out = np.full(expected.shape, np.nan, np.float32)
    assert model(given, out=out) is out
    same(out, expected)

    lengths = [300, 0, 7]
    y, counts = model(given, lengths)
    same(y, moved(plain(x, lengths)[0], usual, result))
    assert list(counts) == list(plain(x, lengths)[1])
    whole, empty, short = model([moved(x[n, : lengths[n]], "tf", source) for n in range(3)])
    same(whole, expected[0, ...])
    same(short, moved(plain(x[2:, :7]), usual, result)[0, ...])
    assert not empty.size

    if "t" in usual:
        stream = model.stream()
        parts = [stream.push(moved(part, "tf", source)) for part in np.split(x[0], [1, 50])]
        same(np.concatenate([*parts, stream.flush()], result.index("t")), expected[0])
    limit = least_arena(device, lambda small: dw.load(path, runtime=small)(given))
    with dw.Runtime(device, arena_limit=limit) as small:
        same(dw.load(path, runtime=small)(given), expected)

    np.save(tmp_path / "item.npy", given[0])
    same(dw.run(model, tmp_path / "item.npy"), expected[0, ...])
    model.warmup(2, 20)
    assert dw.explain(model, 2, 20).steps
    assert dw.audit(model, batch=2, length=20)


def test_images_with_several_results(runtime, tmp_path):
    layers = [CONV | {"output": "map"}, {"type": "mean_pool", "output": "pooled"}]
    layers += [{"type": "slice", "channels": [1, 2], "output": "one"}]
    axes = {"map": "whc", "pooled": "chw", "one": ""}
    outputs = {name: {"axes": [NAMES[each] for each in own]} for name, own in axes.items()}
    plain = dw.load(written(tmp_path, "chw", layers, outputs=list(axes)), runtime=runtime)
    model = dw.load(written(tmp_path, "hwc", layers, outputs=outputs), runtime=runtime)
    x = normal(np.random.default_rng(0), (2, 2, 5, 7), "float32")
    usual, given = plain(x), moved(x, "chw", "hwc").copy()
    expected = {k: moved(usual[k], "chw" if k == "map" else "c", own) for k, own in axes.items()}
    out = {name: np.empty(each.shape, np.float32) for name, each in expected.items()}
    for found in (model(given), model(given, out=out), pickle.loads(pickle.dumps(model))(given)):
        for name in axes:
            same(found[name], expected[name])
    assert dw.explain(model, 2, 5, width=7).steps
    assert dw.audit(model, batch=2, length=5)


@pytest.mark.parametrize("source", ["ft", "ctf", "cft"])
def test_features_have_the_inputs_axes(runtime, tmp_path, source):
    keys = {"features": {"type": "kaldi_fbank"}}
    plain = dw.load(written(tmp_path, "tf", [CONV], **keys), runtime=runtime)
    model = dw.load(written(tmp_path, source, [CONV], **keys), runtime=runtime)
    wave = normal(np.random.default_rng(0), (1, 2000), "float32") / 10
    same(model.features()(wave), moved(plain.features()(wave), "tf", source))
    same(model.from_audio()(wave), plain.from_audio()(wave))
    found, usual = (dw.read_input(each, (wave[0], 16000)) for each in (model, plain))
    same(found, moved(usual, "tf", source))


def test_files_keep_the_axes(tmp_path):
    x, item = np.float32([[0, 0.25, 0.5], [1, 0.75, -1]]), tmp_path / "in" / "item.npy"
    item.parent.mkdir()
    np.save(item, x)
    np.save(item.with_stem("other"), x[:, :2])
    output = {"axes": ["channels", "time"], "sample_rate": 8000}
    stereo = written(tmp_path, "ct", [{"type": "formula", "formula": "-x"}], output=output)
    pool = [{"type": "mean_pool"}, {"type": "slice", "channels": [0, 1]}]
    for model, given, out in (
        (stereo, item, "a.wav"),
        (written(tmp_path, "ct", pool, ""), item.parent, "out"),
    ):
        command = ["run", str(model), str(given), "-o", str(tmp_path / out), "--device=cpu"]
        assert not CliRunner().invoke(app, command, catch_exceptions=False).exit_code
    np.testing.assert_array_equal(soundfile.read(tmp_path / "a.wav")[0], -x.T)
    for name, mean in (("item", 0.25), ("other", 0.125)):
        found = np.load(tmp_path / "out" / f"{name}.npy")
        assert (found.shape, found) == ((), mean)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (["time", "channels"], "leaves out freq, whose size is 6"),
        (["freq", "channels"], "leaves out time"),
        (["time", "freq", "channels", "features"], "each at most once"),
        (["height", "width", "channels"], "must be a list of time, freq and channels"),
        ("time", "must be a list"),
    ],
)
def test_wrong_axes_of_a_result(tmp_path, output, message):
    with pytest.raises(dw.InputError, match=message):
        dw.load(written(tmp_path, "tf", [CONV], output={"axes": output}), device="cpu")


def test_an_input_with_frequencies_has_one_channel(runtime, tmp_path):
    with pytest.raises(dw.InputError, match="channels axis is 2, but it must be 1"):
        dw.load(written(tmp_path, "cft", [CONV]), runtime=runtime)(np.zeros((1, 2, 6, 9)))
    source = {"axes": ["channels", "freq", "time"], "freq": 6, "channels": 2}
    with pytest.raises(dw.InputError, match="has one channel, not 2"):
        dw.load(written(tmp_path, "cft", [CONV], input=source), runtime=runtime)
