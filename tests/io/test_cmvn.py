"""WeNet's CMVN files."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.io import cmvn

# Over 4 frames: means 2 and -3; variances 20 / 4 - 4 = 1 and 100 / 4 - 9 = 16.
FIELDS = {"mean_stat": [8, -12.0], "var_stat": [20, 1e2], "frame_num": 4}
KALDI = " [\n  8 -12 4 \n  20 1e+02 0 ]\n"


def as_json(**changes):
    return json.dumps(FIELDS | changes, indent=1)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        path = tmp_path / "global_cmvn"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return cmvn.read(path)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n", " "])
@pytest.mark.parametrize("text", [as_json(), KALDI], ids=["json", "kaldi"])
def test_mean_and_inverse_deviation(read, text, newline, encoding):
    mean, istd = read(f"\n{text}".replace("\n", newline).encode(encoding))
    assert_array_equal(mean, np.float64([2, -3]), strict=True)
    assert_array_equal(istd, np.float64([1, 0.25]), strict=True)


def test_a_constant_bin_gets_the_floor_even_if_rounding_takes_it_below_zero(read):
    _, istd = read(as_json(var_stat=[16, 35.99999]))
    assert istd.tolist() == pytest.approx([1e10, 1e10])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\0BDM \4\2\0\0\0\4\3\0\0\0", "binary Kaldi.*copy-matrix --binary=false"),
        ("", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("<Nnet>\n<Splice> 560 560", "is not a CMVN file"),
        pytest.param(" " * 2**20 + KALDI, "over the limit", id="large"),
        (as_json()[:-9], "is truncated"),
        ('{"mean_stat": [1]}', "lacks var_stat, frame_num"),
        (as_json(var_stat=[20]), "2 values in mean_stat and 1 in var_stat"),
        (as_json(mean_stat=[]), "not a list of numbers"),
        (as_json(mean_stat=[8, float("nan")]), "nan as value 2 of mean_stat"),
        (as_json(var_stat=[None, 1]), "None as value 1 of var_stat"),
        (as_json(frame_num=True), "True as frame_num"),
        (as_json(frame_num=10**400), "inf as frame_num"),
        (as_json(frame_num=0), "counts 0 frames"),
        (as_json(var_stat=[20, 16]), "bin 1 a variance of -5"),
        (KALDI[:-4], "is truncated"),
        (KALDI + KALDI, "after its matrix"),
        ("[ 8 -12 4 1\n 20 0 ]", r"rows of \[4, 2\] values"),
        ("[ 2 -3\n 1 16 ]", "sums of squares and 0"),
        ("[ ]", "not a list of numbers"),
        (KALDI.replace("-12", "-1,2"), "'-1,2' as value 2"),
        (KALDI.replace("4", "0"), "counts 0 frames"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, content, words):
    with pytest.raises(dw.InputError, match=f"global_cmvn .*{words}"):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(dw.InputError, match=r"cannot read .*absent: No such file"):
        cmvn.read(tmp_path / "absent")
