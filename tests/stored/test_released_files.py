"""What the release c9c064c wrote, in tests/stored. Old tuning results may be misses."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap import pickling
from tests.corpora import assert_as_alone, small
from tests.reference import assert_close, f64, normal

pytestmark = pytest.mark.filterwarnings("error")

STORED = Path(__file__).parents[1] / "stored"
FINGERPRINTS = json.loads((STORED / "fingerprints.json").read_text())
TUNED = {"params": {"width": 16}}  # whisper-tiny, on one item of 20 frames


@pytest.fixture
def cache(tmp_path):
    """A store, a search log and a profile."""
    folder = Path(shutil.copytree(STORED / "cpu", tmp_path / "cache"))
    (folder / "store").chmod(0o700)
    return folder


def test_a_store_is_listed_whole(cache):
    groups = dw.Runtime("cpu", cache_dir=cache).store.contents()
    assert sum(group.entries for group in groups) == len([*(cache / "store").iterdir()])
    kinds = {group.kind for group in groups}
    assert {"ceiling", "choices", "workspaces"} <= kinds and "unreadable" not in kinds


def test_a_search_goes_on_in_a_store_and_a_log(cache):
    log, x = cache / "search.jsonl", normal(np.random.default_rng(0), (1, 80, 20))
    before = log.read_bytes()
    settings = {"tune": "search", "search_trials": 3, "search_log": log, "cache_dir": cache}
    with dw.Runtime("cpu", **settings) as runtime:
        y = dw.load("whisper-tiny", "random", runtime=runtime, **TUNED)(x)
    assert_close(y, f64(small("whisper-tiny", width=16)(x)))
    assert log.read_bytes().startswith(before) and log.stat().st_size > len(before)


def test_a_profile_serves_an_audit(cache):
    report = dw.audit("whisper-tiny", 1, 20, profile=cache / "profile.yaml", **TUNED)
    assert report.device == "x86_64 CPU" and report.worst.arena_bytes > 0


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_model_keeps_the_digest_that_corpus_records_hold(name):
    assert pickling.fingerprint(small(name))[:32] == FINGERPRINTS[name]


def input_digest(path, *state):
    return hashlib.sha256(json.dumps([path, [None] * 3, state]).encode()).hexdigest()[:32]


@pytest.fixture
def corpus(tmp_path):
    """A record holds paths and times that no copy keeps, so those are written again."""
    folder = Path(shutil.copytree(STORED / "corpus", tmp_path.resolve() / "corpus"))
    record, then = folder / "out/.dnnwrap.jsonl", json.loads((folder / "inputs.json").read_text())
    lines = [json.loads(text) for text in record.read_text().splitlines()]
    for line in lines:
        result = folder / "out" / line["result"]
        assert line["input"] == input_digest(*then[result.stem])
        [source] = (folder / "in").glob(f"{result.stem}.*")
        now = source.stat()
        line["input"] = input_digest(str(source), now.st_size, now.st_mtime_ns, now.st_ctime_ns)
        line["mtime_ns"] = result.stat().st_mtime_ns
    record.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder


def test_only_results_that_the_channel_or_the_resampler_changes_are_made_again(corpus):
    def written(**options):
        found = []
        given = (small(), corpus / "in", corpus / "out")
        dw.run_corpus(*given, progress=lambda each, *_: found.append(each), **options)
        return [each.path.stem for each in found if each.status == "written"]

    assert written() == ["phone", "stereo"]
    assert written() == []
    for source in (corpus / "in").iterdir():
        assert_as_alone(small(), source, corpus / "out" / f"{source.stem}.npy")
    assert written(channel=1) == ["stereo"]
    assert written() == ["stereo"]


def test_a_model_file_with_an_activation_of_its_own(host_compiler):
    options = {"device": "cpu", "params": {"width": 4}, "trust_source": True}
    model = dw.load(STORED / "zipformer.yaml", "random", **options)
    y = model(np.linspace(-3, 3, 9 * 80, dtype=np.float32).reshape(1, 9, 80))
    assert_close(y, f64(np.load(STORED / "zipformer.npy")))


def test_a_files_own_activation_hides_a_newer_built_in_one(host_compiler, tmp_path):
    (path := tmp_path / "model.yaml").write_text(
        "format: 1\ninput: {axes: [time, channels], channels: 1}\n"
        "activations: {Mish: {source: 'template <typename T> T f(T x) { return -x; }'}}\n"
        "layers: [{type: activation, activation: mish}, {type: activation, activation: leaky_relu}]"
    )
    y = dw.load(path, "random", device="cpu", trust_source=True)(np.float32([[[-2], [300]]]))
    assert_close(y, f64([[[2], [-3]]]))


def test_a_gpus_store_and_profile_open_without_one(tmp_path):
    cache = Path(shutil.copytree(STORED / "gpu", tmp_path / "cache"))
    (cache / "store").chmod(0o700)
    groups = dw.Runtime("cpu", cache_dir=cache).store.contents()
    assert sum(group.entries for group in groups) == len([*(cache / "store").iterdir()])
    assert {group.kind for group in groups} >= {"ceiling", "choices", "kernel", "workspaces"}
    assert "unreadable" not in {group.kind for group in groups}
    report = dw.audit("whisper-tiny", 1, 20, "float16", cache / "profile.yaml", **TUNED)
    assert "H100" in report.device and not report.worst.exact


@pytest.mark.gpu
def test_a_search_goes_on_in_a_gpus_store_and_log(tmp_path):
    cache = Path(shutil.copytree(STORED / "gpu", tmp_path / "cache"))
    (cache / "store").chmod(0o700)
    log, x = cache / "search.jsonl", normal(np.random.default_rng(0), (1, 80, 20))
    before = log.read_bytes()
    settings = {"tune": "search", "search_trials": 2, "search_log": log, "cache_dir": cache}
    with dw.Runtime("cuda", **settings) as runtime:
        y = dw.load("whisper-tiny", "random", runtime=runtime, **TUNED)(x)
    assert_close(y, f64(small("whisper-tiny", width=16)(x)))
    assert log.read_bytes().startswith(before) and log.stat().st_size > len(before)
