"""What PyTorch's two exporters write, against onnxruntime and the shipped models."""

from collections import Counter

import numpy as np
import pytest
import torch

import dnnwrap as dw
from benchmarks.peers import modules
from tests.onnx_files import alone, normal
from tests.reference import assert_close
from tests.upstream import references
from tests.upstream.networks import USUAL, seeded
from tests.upstream.test_convert import FUNCTIONS, Lambda, upstream
from tests.upstream.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters have many

EXPORTERS = {"torchscript": (False, 13), "dynamo": (True, 20)}
by_each_exporter = pytest.mark.parametrize("exporter", EXPORTERS)


@pytest.fixture
def export(exporter, import_or_skip, tmp_path):
    import_or_skip("onnxscript")
    is_dynamo, opset = EXPORTERS[exporter]

    def exported(module, x, dynamic):
        shapes = {"dynamic_shapes": [dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)]}
        axes = {"dynamic_axes": {"x": {axis: f"axis{axis}" for axis in dynamic}}}
        options = {"dynamo": is_dynamo, "opset_version": opset, **(shapes if is_dynamo else axes)}
        path = tmp_path / "model.onnx"
        with torch.no_grad():
            torch.onnx.export(
                module.eval(),
                (torch.as_tensor(x),),
                path,
                input_names=["x"],
                verbose=False,
                **options,
            )
        return path

    return exported


def steps(model):
    return Counter((type(n.op), n.epilogue) for n in model.dense_call().program.graph.nodes)


def assert_matches(model, path, items, dtype="float32"):
    for found, expected in zip(model(items), alone(path, items), strict=True):
        assert_close(found, expected, dtype)


@by_each_exporter
@pytest.mark.parametrize(
    "name", ["wespeaker-resnet34-embedding", "hifigan", "dac-decoder", "mimi-encoder"]
)
def test_a_network_becomes_the_shipped_model(name, exporter, export, runtime, tmp_path):
    if (name, exporter) == ("mimi-encoder", "dynamo") and torch.__version__ < "2.13":
        pytest.skip("this PyTorch cannot export Mimi's padding")
    network, (module, axis, given, _) = USUAL[name], upstream(name)
    items = [given(network.item(n, n)[None].astype(np.float32))[0] for n in network.lengths]
    path = export(module, np.stack([items[0]] * 2), [0, axis])
    assert_matches(dw.load(path, runtime=runtime), path, items)
    is_same_module = not name.startswith("wespeaker")
    weights = network.save(network.module, tmp_path) if is_same_module else module.state_dict()
    for dtype in ("float32", "float16"):
        shipped = dw.load(name, weights, dtype, runtime, params=network.params)
        assert steps(dw.load(path, None, dtype, runtime)) == steps(shipped)


@by_each_exporter
def test_resnet18_becomes_the_shipped_model(export, runtime):
    module = seeded(references.resnet18()).float()
    path, x = export(module, normal(2, 3, 64, 64), [0, 2, 3]), normal(2, 3, 45, 70)
    assert_close(dw.load(path, runtime=runtime)(x), np.stack(alone(path, x)))
    for dtype in ("float32", "float16"):
        shipped = dw.load("resnet18", module.state_dict(), dtype, runtime)
        assert steps(dw.load(path, None, dtype, runtime)) == steps(shipped)


@by_each_exporter
def test_ecapas_masks_fold_away(export, exporter, runtime):
    # TorchScript's exporter writes the batch size of this model's mask as a number.
    batch, dynamic = (2, [0, 1]) if exporter == "dynamo" else (1, [1])
    path = export(ZOO["ecapa"]()[0], normal(batch, 70, 20), dynamic)
    assert_matches(dw.load(path, runtime=runtime), path, [normal(41, 20), normal(9, 20)])


@by_each_exporter
def test_a_file_in_float16_runs_in_it(export, runtime):
    module = seeded(modules.ResNet34(24, 20, m_channels=4)).half()
    path = export(module, normal(2, 70, 24).astype(np.float16), [0, 1])
    model, x = dw.load(path, runtime=runtime), normal(2, 50, 24).astype(np.float16)
    assert model.dtype == np.float16
    with torch.no_grad():
        assert_close(model(x), module.double()(torch.from_numpy(x).double())[-1].numpy(), "float16")


# An exporter cannot write these, or onnxruntime cannot run them, or they come as sequences.
UNEXPORTED = ("linear", "permutations", "frame norms", "pools", "same", "std_mean")


@by_each_exporter
def test_the_ops_that_convert_takes_load_too(export, cpu):
    class Each(Lambda):
        def forward(self, x):
            y = self.conv(x)
            return [f(y.clone(), self.w) for name, f in FUNCTIONS.items() if name in self.function]

    names = [name for name in FUNCTIONS if name not in (*UNEXPORTED, "positions")]
    module, x = Each(names), normal(3, 3, 26)
    results = dw.load(export(module, normal(2, 3, 17), [0, 2]), runtime=cpu)(x)
    with torch.no_grad():
        expected = module(torch.from_numpy(x))
    for name, found, wanted in zip(names, results.values(), expected, strict=True):
        if name != "softplus with arguments":  # whose threshold TorchScript's exporter drops
            assert_close(found, wanted.numpy())
