"""Results that are written channels-first."""

from dataclasses import replace

import numpy as np
import pytest

from dnnwrap.base.arrays import to_numpy, view
from tests.stacks import INPUTS, Stack, conv


@pytest.mark.parametrize(
    ("rank", "channels", "dtype"),
    [(1, 144, "float16"), (1, 5, "float16"), (1, 12, "float32"), (2, 24, "float16")],
)
def test_a_planar_result(forced, on_gpu, tmp_path, rank, channels, dtype):
    rng = np.random.default_rng(channels)
    last = conv("last", channels, [3, 2][:rank], [2, 5][:rank], activation="gelu")
    positions = [{"type": "positions", "name": "positions", "count": 200}] * (rank == 1)
    stack = Stack(INPUTS[2 - rank], [last, *positions], dtype, tmp_path, rng)
    with forced.runtime("tensor_gemm" if dtype == "float16" else "direct") as runtime:
        model = stack.load(runtime)
        planar = replace(model.interface.results[0], memory_format="NCHW")
        vars(model)["interface"] = replace(model.interface, results=(planar,))
        stack.check_every_way_in(model, [150, 0, 1, 37, 64])

        items = np.stack([stack.item(45) for _ in range(3)])
        y = model(on_gpu(items))
        for item, found in zip(items, to_numpy(y), strict=True):
            stack.check(stack.by_time(found), item)
        assert view(y).meta[1][planar.axes.index("C")] == 22 * (1 if rank == 1 else 5)
        assert not any("unpack" in each for each in forced.fused(runtime, "tensor_gemm"))
