"""Checkpoint files of every format, sound and not, read without PyTorch."""

import gzip
import io
import pickle
import random
import struct
import tracemalloc
import zipfile
from collections import UserDict
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.io.checkpoints import nesting, open_checkpoint, pickles
from tests.checkpoint_files import call, legacy, named, opcodes, read_all, tarred, tensor, zipped

FLOATS = struct.pack("<6f", 0, 1, 2, 3, 4, 5)
DATA = {"data/0": FLOATS}
W, W_VALUES = tensor((2, 3), (3, 1)), np.float32([[0, 1, 2], [3, 4, 5]])


def npz(**arrays):
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


TORCH = {
    "zip": lambda root: zipped(root, DATA),
    "deflated": lambda root: zipped(root, DATA, zipfile.ZIP_DEFLATED),
    "legacy": lambda root: legacy(root, FLOATS),
    "nemo": lambda root: tarred({"./a.yaml": b"", "./model_weights.ckpt": zipped(root, DATA)}),
    "gzipped nemo": lambda root: tarred({"model_weights.ckpt": legacy(root, FLOATS)}, "w:gz"),
}
FILES = {form: write({"w": W}) for form, write in TORCH.items()} | {
    "safetensors": safetensors.numpy.save({"w": W_VALUES}),
    "npz": npz(w=W_VALUES),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        (tmp_path / "w.bin").write_bytes(content)
        return read_all(tmp_path / "w.bin")

    return write_and_read


def assert_only_w(tensors):
    assert list(tensors) == ["w"]
    assert_array_equal(tensors["w"], W_VALUES, strict=True)


@pytest.mark.parametrize("form", FILES)
def test_the_content_tells_the_format(read, form):
    assert_only_w(read(FILES[form]))


def test_safetensors_whose_header_length_looks_like_a_pickle(read):
    header = b'{"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}'.ljust(0x0280)
    assert_only_w(read(b"\x80\2\0\0\0\0\0\0" + header + FLOATS))


@pytest.mark.parametrize("form", TORCH)
def test_views_of_one_storage(read, form):
    views = {
        "transposed": (tensor((3, 2), (1, 3)), [[0, 3], [1, 4], [2, 5]]),
        "odd": (tensor((3,), (2,), offset=1), [1, 3, 5]),
        "expanded": (tensor((2, 2), (0, 1), offset=4), [[4, 5], [4, 5]]),
        "scalar": (tensor((), (), offset=5), 5),
        "empty": (tensor((0,), (1,), offset=6), []),
        "of_a_storage_view": (tensor((2,), (1,), offset=1, view=("1", 2, 3)), [3, 4]),
    }
    tensors = read(TORCH[form]({key: view for key, (view, _) in views.items()}))
    assert {key: values.tolist() for key, values in tensors.items()} == {
        key: expected for key, (_, expected) in views.items()
    }


@pytest.mark.parametrize("order", ["little", "big"])
@pytest.mark.parametrize(
    ("kind", "code", "bits", "dtype"),
    [
        ("Half", "H", (0x3E00, 0xC000), "float16"),
        ("BFloat16", "H", (0x3FC0, 0xC000), "bfloat16"),
        ("Double", "Q", (0x3FF8 << 48, 0xC000 << 48), "float64"),
    ],
)
def test_dtypes_in_both_byte_orders(read, order, kind, code, bits, dtype):
    data = struct.pack(f"{'<' if order == 'little' else '>'}2{code}", *bits)
    members = {"data/0": data, "byteorder": order.encode()}
    values = read(zipped({"w": tensor((2,), (1,), kind=kind)}, members))["w"]
    assert (values.dtype.name, values.tolist()) == (dtype, [1.5, -2])


@pytest.mark.parametrize(
    ("view", "words"),
    [
        (tensor((7,), (1,)), "need 7 elements, but its storage has 6"),
        (tensor((2, 3), (3, 1), offset=1), "need 7 elements"),
        (tensor((2,), (1 << 62,)), "but its storage has 6"),
        (tensor((2,), (1,), offset=-1), "none negative"),
        (tensor((2,), (-1,), offset=1), "none negative"),
        (tensor(("2",), (1,)), "must be integers"),
        (tensor((2, 3), (1,)), "but the strides"),
        (tensor((1 << 40,), (0,)), "over the limit"),
        (tensor((2,), (1,), key="../1"), "lacks"),
        (tensor((2,), (1,), kind="ComplexFloat"), "ComplexFloat elements"),
        (call("torch._utils", "_rebuild_qtensor"), "quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_an_error_only_when_it_is_asked_for(tmp_path, view, words):
    (tmp_path / "w.pt").write_bytes(zipped({"bad": view, "w": W}, DATA))
    with ExitStack() as owner:
        checkpoint = open_checkpoint(owner, tmp_path / "w.pt")
        with pytest.raises(dw.InputError, match=rf"'bad' in .*w\.pt .*{words}"):
            checkpoint["bad"]
        assert_array_equal(checkpoint["w"], W_VALUES)


@pytest.mark.parametrize("form", TORCH)
def test_a_pickle_that_calls_functions_runs_nothing(read, tmp_path, monkeypatch, form):
    made = tmp_path / "made"
    create = f"open({str(made)!r}, 'w').close()"
    (tmp_path / "creates_on_import.py").write_text(create)
    monkeypatch.syspath_prepend(tmp_path)
    root = {
        "shell": call("os", "system", f"touch '{made}'"),
        "eval": call("builtins", "eval", create),
        "import": named("creates_on_import", "anything"),
        "lookalike": tensor((2,), (1,), module="torch._utils.other"),
        "w": W,
    }
    assert_only_w(read(TORCH[form](root)))
    assert not made.exists()


def test_a_tar_member_is_never_written_under_its_name(read, tmp_path):
    members = {str(tmp_path / "made"): b"x", "model_weights.ckpt": FILES["zip"]}
    assert_only_w(read(tarred(members, "w:gz")))
    assert [path.name for path in tmp_path.iterdir()] == ["w.bin"]


def test_a_pickle_inside_an_npz_is_not_opened(read):
    with pytest.raises(dw.InputError, match="allow_pickle"):
        read(npz(w=np.array([{}])))


def put(index):
    return pickle.LONG_BINPUT + struct.pack("<I", index)


def get(index):
    return pickle.LONG_BINGET + struct.pack("<I", index)


def doubling(innermost):
    """Each of 30 levels holds the one below it twice."""
    for level in range(30):
        innermost = opcodes({1: innermost + put(level), 2: get(level)})
    return innermost


ODD = {
    "cycle": pickle.EMPTY_DICT + put(7) + opcodes(1) + get(7) + pickle.SETITEM,
    "deep dicts": b"}K\1" * 20_000 + b"N" + pickle.SETITEM * 20_000,
    "deep key": opcodes({b")" + pickle.TUPLE1 * 50_000: 1}),
    "doubling": doubling(b"}"),
    "huge memo index": b"N" + put(2**32 - 1),
    "long text": opcodes("x" * 20_000_000),
}


@pytest.mark.parametrize("odd", ODD)
def test_odd_objects_cost_little_and_do_not_stop_the_load(read, odd):
    content = zipped({"odd": ODD[odd], "w": W}, DATA)
    tracemalloc.start()
    try:
        assert_only_w(read(content))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("code", [pickle.BINBYTES8, pickle.BINUNICODE8, pickle.BYTEARRAY8])
@pytest.mark.parametrize("form", ["zip", "deflated", "legacy"])
def test_a_huge_declared_length_is_not_allocated(read, form, code):
    with pytest.raises(dw.InputError, match="truncated"):
        read(TORCH[form]({"odd": code + b"\xff" * 8}))


@pytest.mark.parametrize(
    ("module", "limit"),
    [(nesting, "MAX_TENSORS"), (nesting, "MAX_ENTRIES"), (pickles, "MAX_STEPS")],
)
def test_limits_stop_a_blow_up(read, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(dw.InputError, match=r"more than .*\b100 .*state dict alone"):
        read(zipped(doubling(W), DATA))


def test_nested_keys_are_joined_and_nothing_is_stripped(read):
    python2 = call("collections", "OrderedDict", [["w", W]])
    root = {"epoch": 3, "state_dict": {"module.w": W, 0: {"w": W}}, "old": python2}
    assert list(read(zipped(root, DATA))) == ["state_dict.module.w", "state_dict.0.w", "old.w"]


def test_a_callers_mapping_is_flattened_too():
    source = {"model": UserDict(ema={"conv.w": W_VALUES}), "epoch": 3}
    source["itself"] = source
    flat = read_all(source)
    assert list(flat) == ["model.ema.conv.w"]
    assert flat["model.ema.conv.w"] is W_VALUES
    with pytest.raises(dw.InputError, match=r"'a\.w' .* names two values"):
        read_all({"a.w": W_VALUES, "a": {"w": -W_VALUES}})


def test_a_lazy_mapping_is_not_read_through():
    asked = []

    class Lazy(UserDict):
        def __getitem__(self, key):
            asked.append(key)
            return super().__getitem__(key)

    assert open_checkpoint(ExitStack(), Lazy({"a.w": 1, "b.w": 2}))["b.w"] == 2
    assert asked == ["b.w"]


@pytest.mark.parametrize("form", FILES)
def test_a_file_cut_anywhere_is_called_truncated(read, form):
    content = FILES[form]
    # A plain tar is whole before the padding at its end.
    end = len(content.rstrip(b"\0")) if form == "nemo" else len(content)
    for size in [*range(1, 12), *range(12, end, 7), end - 1]:
        with pytest.raises(dw.InputError, match=r"w\.bin is truncated"):
            read(content[:size])


@pytest.mark.parametrize("form", FILES)
def test_a_changed_byte_raises_nothing_but_our_error(read, form):
    rng, refusals = random.Random(0), []
    for _ in range(150):
        content = bytearray(FILES[form])
        content[rng.randrange(len(content.rstrip(b"\0")))] = rng.randrange(256)
        try:
            read(content)
        except dw.InputError as error:
            refusals.append(str(error))
    assert refusals
    assert all("w.bin" in message for message in refusals)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize("name", ["final.pt", "model.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (LFS, "is a Git LFS pointer.*`git lfs pull`"),
        (b"\n<!DOCTYPE html>\n<html>", "is an HTML page"),
    ],
)
def test_what_a_failed_download_leaves(tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(dw.InputError, match=rf"{name}.* {words}"):
        dw.load("wenet-conv2d4", tmp_path / name, device="cpu")


NOT_CHECKPOINTS = {
    "is not a checkpoint": b"RIFF" + bytes(600),
    "not one of torch.save's": pickle.dumps({"w": 1}),
    r"no tensors by name.*state_dict\(\)": zipped({"epoch": 1}, {}),
    "not PyTorch's or NumPy's": FILES["zip"].replace(b"data.pkl", b"read.txt"),
    "other than by deflate": zipped({"w": W}, DATA, zipfile.ZIP_BZIP2),
    "no model_weights.ckpt. It holds 'a.yaml'": tarred({"./a.yaml": b""}),
    "gunzip": gzip.compress(FILES["zip"]),
    "model_weights.ckpt in .* is a Git LFS pointer": tarred({"model_weights.ckpt": LFS}),
    "is damaged": FILES["safetensors"] + b"more",
}


@pytest.mark.parametrize("words", NOT_CHECKPOINTS)
def test_other_files_are_named_for_what_they_are(read, words):
    with pytest.raises(dw.InputError, match=words):
        read(NOT_CHECKPOINTS[words])
