"""Profile files, and a GPU's audit where the CUDA extra is missing."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import dnnwrap as dw
from dnnwrap.base import shipped
from dnnwrap.io import profile_file
from dnnwrap.tuning.autotune import TacticId
from dnnwrap.tuning.partition import GroupChoice, Partition
from dnnwrap.tuning.records import TuningRecord

H100 = shipped.yaml_files("config/profiles")["h100"].read_text()
SOLUTION = Partition((GroupChoice(0, "alone", (TacticId("cudnn", "eng1_k2=3", False),)),))


def with_records(count):
    made = (
        TuningRecord(f"{n:064}", "it's: #1 é", ("a", "b"), "search", 3, [SOLUTION], {"plan": [256]})
        for n in range(count)
    )
    by_digest = {record.digest: record for record in made}
    return replace(profile_file.read("h100"), versions=("cuDNN 9.19.0",), records=by_digest)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_is_read_as_it_was_written(tmp_path, encoding):
    profile = with_records(2)
    (tmp_path / "p.yaml").write_text(profile_file.text_of(profile), encoding, newline="\r\n")
    assert profile_file.read(tmp_path / "p.yaml") == profile


def test_a_store_too_large_for_a_file_keeps_its_latest_choices(tmp_path):
    profile = with_records(4096)
    with pytest.warns(RuntimeWarning, match="of the store's 4096"):
        (tmp_path / "p.yaml").write_text(profile_file.text_of(profile))
    kept = list(profile_file.read(tmp_path / "p.yaml").records)
    assert len(kept) > 1000 and kept == list(profile.records)[: len(kept)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 2", "line 2: format is 2"),
        ("format: 1", "", "'format' is missing"),
        ("device: cuda", "device: tpu", "line 3: unknown device"),
        ("device: cuda", "device: cpu", "describes no gpu"),
        ("name: NVIDIA H100 80GB HBM3", "", "'name' is missing"),
        ("[9, 0]", "9.0", r"line 6: capability must be \[major, minor\]"),
        ("multiprocessors", "multiprocesors", "Did you mean 'multiprocessors'"),
        ("cudnn: '{", "cudnn: '", "cudnn is not as"),
        ("gpu:", "choices: ['{}']\ngpu:", "choices is not as"),
        ("gpu:", "versions: 9\ngpu:", "versions is not as"),
    ],
)
def test_a_bad_profile_is_refused_by_its_line(tmp_path, old, new, message):
    (tmp_path / "p.yaml").write_text(H100.replace(old, new))
    with pytest.raises(dw.InputError, match=message):
        dw.audit("whisper-tiny", profile=tmp_path / "p.yaml")


def test_without_virtual_memory_the_audit_counts_the_whole_limit(tmp_path):
    h100 = profile_file.read("h100")
    profile = replace(h100, gpu=h100.gpu._replace(has_virtual_memory=False))
    (tmp_path / "p.yaml").write_text(profile_file.text_of(profile))
    assert "virtual_memory" not in profile_file.text_of(h100)  # which an older reader would refuse
    settings = {"providers": ["kernels"], "arena_limit": "300MiB", "budget": "200MiB"}
    report = dw.audit("wenet-conv2d4", 1, 100, profile=tmp_path / "p.yaml", **settings)
    assert report.worst.arena_bytes == 300 << 20 and report.over
    assert not dw.audit("wenet-conv2d4", 1, 100, profile="h100", **settings).over


def test_an_unknown_profile_names_the_shipped_ones():
    with pytest.raises(dw.InputError, match=r"Did you mean 'h100'.*--save-profile"):
        dw.audit("whisper-tiny", profile="a100")


def test_without_cudnn_the_limit_stands_in_and_the_cure_is_named():
    script = (
        "import sys; sys.modules['cuda'] = None; from dnnwrap.cli import main; main()",
        *("audit", "wenet-conv2d4", "--profile", "h100", "--dtype", "float16", "--json"),
        *("--config", "low-memory", "--arena-size", "0", "--device", "cuda"),
    )
    done = subprocess.run([sys.executable, "-c", *script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["worst"]["workspace_bytes"], report["worst"]["exact"]) == (8 << 20, False)
    assert "pip install 'dnnwrap[cu" in done.stderr
    assert None in [step["uncapped_bytes"] for step in report["steps"]]
