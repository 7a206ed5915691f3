"""Formulas, each with the same in plain NumPy."""

import math

import numpy as np
import yaml

import dnnwrap as dw

erf = np.vectorize(math.erf)

FORMULAS = {
    "x": lambda x: x,
    "-x - -2 * (3 - 1e-9) / 4 + 1e-60 * x + 1e-40": lambda x: -x + 1.5,
    "sin(x) + cos(2 * x) - erf(x) * exp(-abs(x))": lambda x: (
        np.sin(x) + np.cos(2 * x) - erf(x) * np.exp(-abs(x))
    ),
    "log(x**2 + 1) + log1p(abs(x)) / sqrt(2 + tanh(x))": lambda x: (
        np.log(x * x + 1) + np.log1p(abs(x)) / np.sqrt(2 + np.tanh(x))
    ),
    "(x + 1)**3 + (x*x + 1)**-0.5 + (x*x + 2)**-1 + abs(x)**0.5 + abs(x)**1.7 + 2**x": lambda x: (
        (x + 1) ** 3 + (x * x + 1) ** -0.5 + 1 / (x * x + 2) + abs(x) ** 0.5 + abs(x) ** 1.7 + 2**x
    ),
    "minimum(maximum(x, -0.5), 1) + if_positive(x, 2, -3) * sigmoid(0)": lambda x: (
        np.clip(x, -0.5, 1) + np.where(x > 0, 1, -1.5)
    ),
    "silu(relu(x - 1) + 2)": lambda x: (u := np.maximum(x - 1, 0) + 2) / (1 + np.exp(-u)),
}


def load(folder, layers, runtime, dtype="float32", channels=8, **keys):
    file = {"format": 1, "input": {"axes": ["time", "channels"], "channels": channels}}
    (folder / "model.yaml").write_text(yaml.safe_dump(file | {"layers": layers} | keys))
    return dw.load(folder / "model.yaml", "random", dtype, runtime)


def of_each(folder, runtime, dtype="float32"):
    """A model with an output for each of them, named by its number."""
    layers = [
        {"type": "formula", "formula": text, "input": "input", "output": f"y{number}"}
        for number, text in enumerate(FORMULAS)
    ]
    return load(folder, layers, runtime, dtype, outputs=[each["output"] for each in layers])
