"""Finding a checkpoint's files: in a folder, through an index of shards, and on the hub."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import save

import dnnwrap as dw
from dnnwrap.io.checkpoints import open_checkpoint
from tests.checkpoint_files import read_all

INDEX = "model.safetensors.index.json"
COMMIT = "c0" * 20


def write(path, **values):
    path.write_bytes(save({key: np.float32([value]) for key, value in values.items()}))


def write_index(path, encoding="utf-8", **shards):
    path.write_text(json.dumps({"metadata": {}, "weight_map": shards}, indent=2), encoding)


def test_the_order_of_usual_names(tmp_path):
    order = ["model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"]
    order += ["final.pt", "avg_model.pt", "model_weights.ckpt", "other.nemo"]
    for rank, name in enumerate(order):
        if name.endswith(".json"):
            write_index(tmp_path / name, w=f"shard{rank}")
        write(tmp_path / (f"shard{rank}" if name.endswith(".json") else name), w=rank)
    for rank, name in enumerate(order):
        assert read_all(tmp_path) == {"w": rank}
        (tmp_path / name).unlink()
    with pytest.raises(dw.InputError, match="holds no checkpoint"):
        read_all(tmp_path)


def test_a_folder_with_other_names(tmp_path):
    write_index(tmp_path / "a.safetensors.index.json", w="a-00001-of-00001.safetensors")
    write(tmp_path / "a-00001-of-00001.safetensors", w=1)
    write(tmp_path / "._a.safetensors", w=2)  # as macOS leaves them
    assert read_all(tmp_path) == {"w": 1}
    write(tmp_path / "10.pt", w=3)
    with pytest.raises(dw.InputError, match=r"2 checkpoints: 10\.pt, a\.safetensors\.index\.json"):
        read_all(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_shard_is_opened_only_for_its_keys(tmp_path, encoding):
    write_index(tmp_path / INDEX, encoding, a="one", b="two", c="one")
    write(tmp_path / "one", a=1)
    with ExitStack() as owner:
        checkpoint = open_checkpoint(owner, tmp_path / INDEX)
        assert (list(checkpoint), checkpoint["a"]) == (["a", "b", "c"], 1)
        with pytest.raises(dw.InputError, match=r"the shard \S+two, which is missing"):
            checkpoint["b"]
        with pytest.raises(dw.InputError, match=r"'c' in .* is not in its shard, one"):
            checkpoint["c"]


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "..\\outside", "{}", "", 1])
def test_a_shard_name_stays_in_the_folder(tmp_path, name):
    write(tmp_path / "outside", w=1)
    (tmp_path / "model").mkdir()
    write_index(tmp_path / "model" / INDEX, w=str(tmp_path / "outside") if name == "{}" else name)
    with pytest.raises(dw.InputError, match="not a file inside the index's folder"):
        read_all(tmp_path / "model")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"metadata": {}', "is truncated"),
        ('{"weight_map": {"w": "mod', "is truncated"),
        ('{"weight_map": {"w": "a",}}', "not valid JSON at line 1"),
        ('{"weight_map": {"w": "a", "w": "b"}}', "the key 'w' 2 times"),
        ('{"d_model": 384}', "has no weight_map"),
    ],
)
def test_a_bad_index(tmp_path, text, words):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(dw.InputError, match=words):
        read_all(tmp_path)


@pytest.fixture
def snapshot(tmp_path):
    """A repository of two shards as the hub's cache holds it, each file a link to a blob."""
    repo = tmp_path / "models--org--repo"
    folder = repo / "snapshots" / COMMIT
    for each in (folder, repo / "blobs", repo / "refs"):
        each.mkdir(parents=True)
    (repo / "refs" / "main").write_text(COMMIT)
    for blob, name in enumerate([INDEX, "one", "two"]):
        (folder / name).symlink_to(f"../../blobs/{blob}")
    write_index(folder / INDEX, a="one", b="two")
    write(folder / "one", a=1)
    write(folder / "two", b=2)
    return folder


def test_a_folder_of_links(snapshot):
    assert read_all(snapshot) == read_all(snapshot / INDEX) == {"a": 1, "b": 2}


def test_a_warm_cache_works_offline(snapshot, tmp_path):
    code = (
        "import contextlib; from dnnwrap.io.checkpoints import open_checkpoint;"
        "print(open_checkpoint(contextlib.ExitStack(), 'hf:org/repo')['b'])"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=offline).strip() == b"[2.]"
