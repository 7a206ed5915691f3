import os
import subprocess
import sys

import pytest

import dnnwrap as dw
from dnnwrap.base import shipped
from dnnwrap.base.settings import NAMES, Settings, read_file


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        *(("64MiB", 2**26), ("0.5 GiB", 2**29), ("512MB", 512_000_000), ("1kib", 1024)),
        *(("512Mi", 2**29), ("1e9", 10**9), ("512 bytes", 512), (100, 100), (0.5 * 2001, 1000)),
    ],
)
def test_sizes(size, expected):
    assert dw.Runtime(workspace_limit=size).settings.workspace_limit == expected


def test_the_default_file_gives_every_setting_at_its_default():
    assert Settings.parse(read_file("default")) == Settings()
    text = shipped.yaml_files("config")["default"].read_text()
    assert all(f"\n{name}:" in text for name in NAMES)


def test_keywords_take_precedence_over_a_file():
    settings = dw.Runtime.from_yaml("low-memory", device="cpu", arena_size="1MiB").settings
    assert (settings.arena_size, settings.arena_limit) == (2**20, 2**28)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("arena_limt: 1GiB", "line 2: unknown key 'arena_limt'. Did you mean 'arena_limit'"),
        ("device: cpu", "line 2: duplicate key 'device'"),
        ("arena_limit: 64M", "line 2: arena_limit must be a number of bytes or a size"),
        ("arena_limit: 512m", "Write 512MiB for powers of 1024, or 512MB"),
        ("arena_limit: 1,5 GB", "A comma could mark decimals or thousands"),
        ("workspace_limit: 0.5", "not 0.5. Add a unit"),
        ("allow_tf32: no", "line 2: allow_tf32 must be true or false"),
        ("tune: fast", "line 2: unknown tune mode 'fast'"),
        ("arena_size: 3GiB", "is over arena_limit"),
        ("providers: [cudnn]", "cannot run on the CPU"),
    ],
)
def test_a_mistake_in_a_file(tmp_path, line, words):
    (tmp_path / "s.yaml").write_text(f"device: cpu\n{line}\n")
    with pytest.raises(dw.InputError, match=words):
        dw.Runtime.from_yaml(tmp_path / "s.yaml")


def test_a_files_paths_start_from_its_folder(tmp_path):
    (tmp_path / "s.yaml").write_text("search_log: trials.jsonl\ncache_dir: cache\n")
    values = read_file(tmp_path / "s.yaml")
    assert values == {"search_log": tmp_path / "trials.jsonl", "cache_dir": tmp_path / "cache"}


def without_a_gpu(program):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-W", "error", "-c", program]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_an_error():
    done = without_a_gpu("import dnnwrap as dw; print(dw.Runtime().device); dw.Runtime('cuda')")
    assert done.stdout == "cpu\n"
    assert "DeviceError: device='cuda' needs a GPU, but" in done.stderr


def test_running_a_model_imports_nothing_for_audio_the_hub_the_cli_or_cuda():
    done = without_a_gpu(
        "import sys, numpy, dnnwrap\n"
        "dnnwrap.load('wenet-conv2d4', 'random')(numpy.ones((1, 7, 80)))\n"
        "print(*sys.modules)"
    )
    modules = set(done.stdout.split())
    assert "dnnwrap.runtime" in modules
    heavy = "soundfile soxr huggingface_hub typer rich cuda.bindings torch"
    assert not modules & set(heavy.split())
