"""Each primitive of an expression, in CUDA."""

import numpy as np
import pytest

import dnnwrap as dw
from tests.formulas import FORMULAS, of_each
from tests.reference import assert_close, f64, normal


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_formulas(gpu, tmp_path, dtype):
    x = normal(np.random.default_rng(0), (2, 9, 8), dtype)
    x[0, 0, 0] = np.nan
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic") as runtime:
        found = of_each(tmp_path, runtime, dtype)(x)
    for y, reference in zip(found.values(), FORMULAS.values(), strict=True):
        assert np.isnan(y[0, 0, 0])
        assert_close(y[:, 1:], reference(f64(x[:, 1:])), dtype)
