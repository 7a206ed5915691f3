"""Files that PyTorch and transformers wrote."""

import argparse
import collections
import json
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.io.checkpoints import open_checkpoint
from tests.checkpoint_files import read_all
from tests.reference import wenet_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Callback:
    def __init__(self):
        self.itself, self.best = self, torch.tensor(0.5)


class AttributeDict(dict):
    pass


class Tagged(torch.Tensor):
    pass


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def save_as(value, **options):
        is_zip = request.param == "zip"
        torch.save(value, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / "w.pt"

    return save_as


def assert_same(checkpoint, state, prefix=""):
    for key, expected in state.items():
        values = checkpoint[prefix + key]
        assert f"torch.{values.dtype}" == str(expected.dtype), key
        assert (values.shape, values.tolist()) == (expected.shape, expected.tolist()), key


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_training_checkpoint(save, protocol):
    base = torch.arange(60.0).reshape(3, 4, 5) / 7
    annotated = torch.nn.Parameter(base + 1)
    annotated.note = "has state"
    dtypes = ("float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
    state = collections.OrderedDict(
        {name: base.to(getattr(torch, name)) for name in dtypes},
        whole=base,
        tied=base,
        view=base.permute(2, 0, 1)[1::2, 1:],
        expanded=base[1, 2].expand(2, 5),
        scalar=base[2, 3, 4],
        empty=torch.empty(0, 3),
        negated=torch._neg_view(base),
        parameter=torch.nn.Parameter(base),
        annotated=annotated,
        subclass=base.as_subclass(Tagged),
    )
    others = {
        "args": argparse.Namespace(rate=1e-3, folder=Path("exp"), device=torch.device("cuda")),
        "callbacks": {Callback: Callback(), (1, 2): None},
        "numpy": [np.float32(1), np.arange(1000), np.random.RandomState(0).get_state()],
        "builtins": [{1}, frozenset("a"), b"\xff" * 300, bytearray(3), 2**3000, 1j, range(2), "é"],
        "counts": collections.defaultdict(list, a=[1]),
    }
    path = save(others | {"ema": AttributeDict(state_dict=state)}, pickle_protocol=protocol)
    checkpoint = read_all(path)
    assert list(checkpoint) == [f"ema.state_dict.{key}" for key in state]
    assert_same(checkpoint, state, "ema.state_dict.")


def test_other_kinds_of_tensor_are_refused_one_by_one(save):
    dense = torch.eye(2)
    kinds = {
        "sparse": dense.to_sparse(),
        "quantized": torch.quantize_per_tensor(dense, 0.1, 0, torch.qint32),
        "meta": dense.to("meta"),
        "float8": dense.to(torch.float8_e4m3fn),
        "Complex": dense.to(torch.complex128),
        "NumPy": np.eye(2),
    }
    with ExitStack() as owner:
        checkpoint = open_checkpoint(owner, save(kinds | {"w": dense}))
        assert_same(checkpoint, {"w": dense})
        for kind in kinds:
            with pytest.raises(dw.InputError, match=f" is a .*{kind}.*dense float tensor"):
                checkpoint[kind]


def test_float8_in_safetensors_is_named(tmp_path):
    safetensors.torch.save_file({"w": torch.eye(2).to(torch.float8_e4m3fn)}, tmp_path / "w")
    with pytest.raises(dw.InputError, match="is F8_E4M3, and cannot be read"):
        read_all(tmp_path / "w")


def small_module():
    return torch.nn.Sequential(
        torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1)), torch.nn.BatchNorm1d(3)
    )


def test_a_whole_module(save):
    module = small_module()
    checkpoint = read_all(save({"model": module}))
    assert len(checkpoint) == len(module.state_dict())
    assert_same(checkpoint, module.state_dict(), "model.")


def test_a_torchscript_archive(tmp_path):
    module = small_module()
    torch.jit.script(module).save(tmp_path / "final.zip")
    assert_same(read_all(tmp_path / "final.zip"), module.state_dict())


def test_the_rest_of_a_file_and_of_a_storage_is_not_read(save):
    large = torch.arange(4_000_000.0).reshape(8, -1)  # 16 MB
    wanted = {"row": large[5, 100:200], "columns": large[:, 7:10].T}
    path = save(wanted | {"unrelated": -large})
    before = bytes_read()
    tracemalloc.start()
    try:
        with ExitStack() as owner:
            assert_same(open_checkpoint(owner, path), wanted)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    assert bytes_read() - before < 500_000


def bytes_read():
    """By this process so far, where the system says."""
    counts = Path("/proc/self/io")
    return int(counts.read_text().split()[1]) if counts.exists() else 0


def test_a_load_does_not_import_torch(save, tmp_path):
    state = wenet_checkpoint("wenet-conv2d8", np.random.default_rng(0))
    path = save({"model": {f"module.{key}": torch.from_numpy(v) for key, v in state.items()}})
    code = (
        "import sys, numpy, dnnwrap;"
        "model = dnnwrap.load('wenet-conv2d8', sys.argv[1], device='cpu');"
        "numpy.save(sys.argv[2], model.state_dict()['linear.weight']); print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, path, tmp_path / "out.npy"]
    modules = subprocess.check_output(command, text=True).split()
    assert not {"torch", "safetensors", "huggingface_hub"} & set(modules)
    assert_array_equal(np.load(tmp_path / "out.npy"), state["encoder.embed.linear.weight"])


def test_the_shards_of_save_pretrained(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = transformers.WhisperModel(transformers.WhisperConfig(d_model=12, **sizes))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_same(read_all(tmp_path), model.state_dict())

    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(shards.values()) - {shards["encoder.conv1.weight"]}
    assert unneeded
    for name in unneeded:
        (tmp_path / name).unlink()
    with ExitStack() as owner:
        checkpoint = open_checkpoint(owner, tmp_path)
        assert_same(checkpoint, {"weight": model.encoder.conv1.weight}, "encoder.conv1.")
