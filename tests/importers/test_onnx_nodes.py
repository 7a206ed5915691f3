"""ONNX's own node tests. Each gives its expected values, or is refused for a reason that we know.

A model has one input, with a batch and then time or an image. So a case is tried as it is, with
its other inputs as weights; with those joined into its first; and within a batch of one.
"""

import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import dnnwrap as dw
from dnnwrap.importers.onnx import table
from tests.reference import f64

pytestmark = pytest.mark.filterwarnings("ignore:.*exported for a length")

FLOATS = ("float32", "float16", "bfloat16")
OTHERS = ("Constant", "CastLike", "Identity", "Shape", "Size", "ConstantOfShape", "Range")
# The cases in our dtypes and ranks that the manual's table rules out.
BEYOND_US = (
    "averagepool.*dilations",
    "training|dropout.*mask|argmax",
    "constant_pad|negative_pad",  # with a value, or with a crop
    # Along the batch or over several axes, or they split or join an axis.
    r"normalization_\dd_axis(0|_negative_[2-4])|normalization_(3d_axis1|4d_axis[12])",
    "reduce_mean_default_axes|flatten|reshape|expand|tile|test_squeeze$|unsqueeze_axis_0",
    "gemm.*(transposeA|all_attributes|high_rank_transpose)|matmul_(.d_)?(3d|4d|bcast)",
    "prelu_example",  # with a slope for each value
    "gather|slice_neg_steps",  # other than a run of neighbours
    "reduce_sum|softmax",  # which we have only within a pooling
)


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def arrays(given):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in given]


def forms(case, inputs):
    """Each file, with its input and the number of axes that it puts before those of a result."""
    graph, first = case.model.graph, inputs[0]
    names = [each.name for each in graph.input]
    alike = [
        n
        for n, x in zip(names, inputs, strict=True)
        if (x.shape, x.dtype) == (first.shape, first.dtype)
    ]
    for added in range(max(2 - first.ndim, 0), 5 - first.ndim):
        for joined in dict.fromkeys([(names[0],), tuple(alike)]):
            given = dict(zip(names, inputs, strict=True))
            x = np.concatenate([given.pop(name)[(None,) * added] for name in joined], 1)
            parts = [f"part {name}" for name in joined]
            given |= {
                "first axes": np.arange(added),
                "sizes": np.full(len(parts), x.shape[1] // len(parts)),
            }
            before = [helper.make_node("Identity", ["given"], parts[:1])]
            if len(parts) > 1:
                before = [helper.make_node("Split", ["given", "sizes"], parts, axis=1)]
            before += map(mover("Squeeze", added), parts, joined)
            ends = [f"end {each.name}" for each in graph.output]
            after = map(mover("Unsqueeze", added), [each.name for each in graph.output], ends)
            source = helper.make_tensor_value_info(
                "given", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            whole = helper.make_graph(
                [*before, *graph.node, *after],
                "",
                [source],
                [*map(helper.make_empty_tensor_value_info, ends)],
                [*graph.initializer, *(numpy_helper.from_array(v, k) for k, v in given.items())],
            )
            yield helper.make_model(whole, opset_imports=case.model.opset_import), x, added, ends


def mover(op, count):
    if count:
        return lambda x, y: helper.make_node(op, [x, "first axes"], [y])
    return lambda x, y: helper.make_node("Identity", [x], [y])


def is_taken(case, path, runtime):
    """In any form. Its results are checked in each."""
    inputs, expected = map(arrays, case.data_sets[0])
    if case.model.graph.node[0].op_type == "LayerNormalization":
        del expected[1:]  # which are for training
    models = []
    for model, x, added, ends in forms(case, [*map(np.asarray, inputs)]):
        onnx.save(model, path)
        for axis in (None, *range(1, x.ndim)):
            with suppress(dw.InputError):
                loaded = dw.load(
                    path, None, None, runtime, outputs=ends[: len(expected)], time_axis=axis
                )
                models.append((loaded, x, added))
    for model, x, added in models:
        found = model(x)
        for y, wanted in zip(found.values() if expected[1:] else [found], expected, strict=True):
            assert y.shape == (1,) * added + wanted.shape, case.name
            rtol = case.rtol if wanted.itemsize == 4 else 2**-6  # two steps of bfloat16
            np.testing.assert_allclose(
                f64(y).ravel(), f64(wanted).ravel(), rtol, 1e-6, err_msg=case.name
            )
    return bool(models)


def test_each_case_passes_or_is_refused(tmp_path):
    passed, missed = [], []
    with dw.Runtime("cpu", tune="heuristic") as runtime:
        for case in cases():
            ops = [node.op_type for node in case.model.graph.node]
            inputs, expected = map(arrays, case.data_sets[0])
            are_arrays = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *expected))
            if not (
                inputs
                and are_arrays
                and inputs[0].size * expected[0].size
                and set(ops) <= {*table.OPS, *OTHERS}
            ):
                continue
            ends = inputs[0], expected[0]
            is_ours = all(x.dtype.name in FLOATS and 1 <= x.ndim <= 4 and x.size for x in ends)
            if is_taken(case, tmp_path / "case.onnx", runtime):
                passed.append(case.name)
            elif is_ours and len(ops) == 1 and not any(re.search(p, case.name) for p in BEYOND_US):
                missed.append(case.name)
    assert not missed
    assert len(passed) > 300


def test_the_manual_lists_each_op():
    text = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    rows = re.findall(r"^\|[^|]*\|([^|]*)\|", text.split("## Ops")[1].split("##")[0], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == set(table.OPS)
