"""The formula layer, against NumPy."""

import pickle
import warnings

import numpy as np
import pytest

import dnnwrap as dw
from tests.formulas import FORMULAS, load, of_each
from tests.reference import assert_close, f64, normal


def formula(text, **keys):
    return {"type": "formula", "formula": text, **keys}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_operators_and_functions(runtime, tmp_path, dtype):
    x = normal(np.random.default_rng(0), (2, 9, 8), dtype)
    x[0, 0, 0] = np.nan
    found = of_each(tmp_path, runtime, dtype)(x)
    for y, reference in zip(found.values(), FORMULAS.values(), strict=True):
        assert np.isnan(y[0, 0, 0])
        assert_close(y[:, 1:], reference(f64(x[:, 1:])), dtype)


@pytest.mark.parametrize("inputs", [["input", "mean", "std"], ["std", "mean", "input"]])
def test_vectors_count_at_each_frame_in_any_place(runtime, tmp_path, inputs):
    layers = [{"type": f"{n}_pool", "input": "input", "output": n} for n in ("mean", "std")]
    layers += [
        formula("(x - y) / (z*z + 1) * gain + t0", name="a", inputs=inputs, output="frames"),
        formula("x1 * x - y", name="b", inputs=["mean", "std"], output="vector"),
    ]
    model = load(tmp_path, layers, runtime, outputs=["frames", "vector"])
    state = model.state_dict()
    assert list(state) == ["a.gain", "a.t0", "b.x1"]
    items = [normal(np.random.default_rng(n), (n, 8), "float32") for n in (5, 12)]
    for each in (model, pickle.loads(pickle.dumps(model))):
        for item, found in zip(items, each(items), strict=True):
            known = {"input": f64(item), "mean": f64(item).mean(0), "std": f64(item).std(0)}
            x, y, z = map(known.get, inputs)
            assert_close(found["frames"], (x - y) / (z * z + 1) * state["a.gain"] + state["a.t0"])
            assert_close(found["vector"], state["b.x1"] * known["mean"] - known["std"])


def test_the_gaps_between_items_give_no_warning_and_no_nan(runtime, tmp_path):
    pool = {"type": "avg_pool1d", "kernel_size": 3, "stride": 1, "padding": 1}
    model = load(tmp_path, [formula("log(x) + sqrt(x - 1)"), pool], runtime, channels=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for y in model([np.full((n, 1), 5, np.float32) for n in (2, 2)]):
            np.testing.assert_allclose(y, np.full((2, 1), (np.log(5) + 2) * 2 / 3), rtol=1e-6)


def test_repeated_arguments_do_not_multiply(runtime, tmp_path):
    model = load(tmp_path, [formula("gelu_tanh(" * 40 + "x" + ")" * 40 + " + x" * 60)], runtime)
    np.testing.assert_allclose(model(np.full((1, 1, 8), 10, np.float32)), 610)


def test_parameters_are_numbers_or_formulas(runtime, tmp_path):
    layers = [formula("$slope ** 2 * $term"), formula("$term"), formula("x" + " " * 300 + "+ 1")]
    model = load(tmp_path, layers, runtime, params={"slope": -0.5, "term": "x + 4"})
    np.testing.assert_allclose(model(np.full((1, 1, 8), 8, np.float32)), 0.25 * 12 + 4 + 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (3, "formula must be text"),
        ("x +", "not arithmetic"),
        ("x % 2", "'x % 2' is not supported"),
        ("x.real + True", "'x.real' is not supported"),
        ("sine(x)", "Did you mean 'sin'"),
        ("maximum(x)", "must number 2, not 1"),
        ("x * 1e39", "must be a finite number"),
        ("x + log(0)", r"log\(0\) must be a finite number"),
        ("x * 9 ** 9 ** 9", "must be a finite number"),
        ("2 * w", "reads no input"),
        ("x + y", "takes 2 to 3 inputs, not 1"),
        ("x" + "+x" * 101, "101 operations, over the limit of 100"),
        ("x" + "+x" * 600, "1201 characters, over the limit of 1024"),
        ("x+a+b+c+d+e+f+g+h+i", "9 weights, over the limit of 8"),
        ("x * $absent", "unknown parameter"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_mistakes(tmp_path, text, message):
    with pytest.raises(dw.InputError, match=message):
        load(tmp_path, [formula(text)], dw.Runtime("cpu"))
