"""Files that are small on disk but huge in effect are refused before they take effect."""

import os
import subprocess
import sys
import zipfile
from functools import partial

import pytest

import dnnwrap as dw
from tests.checkpoint_files import npy_claiming

FLAT = "format: 1\ninput: {axes: [time, channels], channels: 4}\n"
PLANE = "format: 1\ninput: {axes: [time, freq], freq: 4}\n"
IMAGE = "format: 1\ninput: {axes: [channels, height, width], channels: 1}\n"


def layer(kind, start=FLAT, **keys):
    return f"{start}layers: {[{'type': kind, 'name': 'c$index', 'repeat': 1} | keys]}\n"


def conv(**keys):
    return layer("conv1d", **{"out_channels": 4, "kernel_size": 1} | keys)


def keys(count, value):
    return "{" + ", ".join(f"p{number}: {value}" for number in range(count)) + "}"


LAUGHS = ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))
FORMULA = "$a" + " + 1" * 60
TOO_LARGE = {
    "size": ("#" * 2**20 + "\n", "larger than 1048576 bytes"),
    "nested lists": ("a: " + "[" * 10**5, "deeper than the limit of 32"),
    "nested indents": ("a:\n " + "- " * 10**5, "deeper than the limit of 32"),
    "values": (f"a: [{'1,' * 10**5}]", "over 100000 values"),
    "aliases of lists": (f"a: [&a0 1, {LAUGHS}]", "over 100000 values"),
    "aliases of text": (f"a: [&a {'1' * 10**5}, {'*a, ' * 10**4}]", "over 1048576 characters"),
    "keys": (f"params: {keys(1001, 1)}", "1001 keys, over the limit of 1000"),
    "nested repeats": (
        layer("b", repeat=99) + "blocks: {b: {layers: [{type: glu, repeat: 99}]}}",
        "over 1000 layers",
    ),
    "repeated formulas": (
        layer("b", repeat=999)
        + f"params: {{a: 1}}\nblocks: {{b: {{layers: [], params: {keys(999, FORMULA)}}}}}",
        "layers take over 1048576 characters",
    ),
    "one tensor": (conv(out_channels=2 * 10**8), "1000000000 weights.*limit of 536870912"),
    "many tensors": (conv(out_channels=4096, repeat=999), "'c32'.*limit of 536870912"),
    "positions": (layer("positions", count=10**9 // 4), "1000000000 weights"),
    "the input": (conv().replace("4}", "5000000}", 1), "line 2: a frame has 5000000 values"),
    "frequencies": (layer("pad", PLANE, padding=[0, 10**5], repeat=99), "4200004 values"),
    "a kernel": (conv(kernel_size=10**5), "100000 taps, over the limit of 65536"),
    "a pool": (layer("max_pool2d", IMAGE, kernel_size=999), "998001 taps"),
    "dilation": (conv(kernel_size=2, dilation=10**9), "1000000001 positions"),
    "padding": (layer("pad", IMAGE, padding=1000), "4000000 positions, over the limit of 1048576"),
    "much padding in all": (conv(padding=10**5, repeat=99), "'c5'.* 1200000 steps"),
    "strides": (conv(stride=2, repeat=999), "'c20'.* 2097152 steps.*limit of 1048576"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.yaml"


@pytest.mark.parametrize("kind", TOO_LARGE)
@pytest.mark.parametrize(
    "use", [partial(dw.load, weights="random"), partial(dw.audit, profile="cpu")]
)
def test_a_refusal_names_the_file_the_limit_and_a_cure(path, kind, use):
    text, words = TOO_LARGE[kind]
    path.write_text(text)
    with pytest.raises(dw.InputError, match=rf"model\.yaml.*{words}.*\. [A-Z].*\.$"):
        use(path)


def test_the_limits_leave_room_for_large_real_front_ends(path):
    stft = "{type: conv1d, name: stft, out_channels: 2, kernel_size: 16384, stride: 512}"
    wide = "{type: conv1d, name: wide, out_channels: 2, kernel_size: 3, dilation: 512}"
    path.write_text(f"format: 1\ninput: {{axes: [time]}}\nlayers: [{stft}, {wide}]")
    assert dw.load(path, "random").state_dict()["stft.weight"].shape == (2, 1, 16384)


def test_a_chain_of_extends(tmp_path):
    (tmp_path / "0.yaml").write_text(conv())
    for number in range(17):
        (tmp_path / f"{number + 1}.yaml").write_text(f"format: 1\nextends: {number}.yaml")
    assert "c0.weight" in dw.load(tmp_path / "16.yaml", "random").state_dict()
    with pytest.raises(dw.InputError, match=r"17\.yaml extends a chain of over 16 files"):
        dw.load(tmp_path / "17.yaml", "random")


@pytest.mark.parametrize("role", ["model", "extends", "weights", "cmvn", "config", "profile"])
@pytest.mark.parametrize("kind", ["pipe", "endless", "loop"])
def test_a_file_with_no_end_or_no_start(tmp_path, path, role, kind):
    odd = tmp_path / "odd.yaml"
    if kind == "pipe":
        os.mkfifo(odd)
    else:
        odd.symlink_to("/dev/zero" if kind == "endless" else odd)
    path.write_text("format: 1\nextends: odd.yaml")
    with pytest.raises(dw.InputError, match=r"odd\.yaml"):
        if role in ("config", "profile"):
            dw.audit("conformer-conv", **{role: odd})
        elif role == "extends":
            dw.load(path)
        else:
            dw.load(**{"model": "wenet-conv2d4", "weights": "random", role: odd})


def test_an_npz_whose_header_claims_more_than_it_holds(tmp_path, path):
    path.write_text(conv(bias=False))
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("c0.weight.npy", npy_claiming((10**6, 10**6)))
    with pytest.raises(dw.InputError, match=r"w\.npz is truncated.* 4000000000000 bytes"):
        dw.load(path, tmp_path / "w.npz")


def test_weights_within_the_limit_that_the_host_cannot_hold(path):
    path.write_text(layer("positions", count=2**27))
    program = f"""
import resource, dnnwrap as dw
runtime = dw.Runtime("cpu", arena_limit="1MiB")
dw.load("conformer-conv", "random", runtime=runtime)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
dw.load({str(path)!r}, "random", runtime=runtime)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "LimitError: model does not fit in the host's memory" in done.stderr
