"""The manual's examples run as they are written. docs/development.md says how to mark one."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import dnnwrap as dw
from dnnwrap.base import settings
from tests import manual

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
OUTCOMES = {  # what a page's text says of its examples, beyond their shapes
    "README.md": "torch.cosine_similarity(x, y, 0) > 0.7 "
    "and {'encoder', 'decoder'} <= set(dw.torch.report(mimi).replaced)",
    "docs/guides/corpus.md": "(report.kept, report.failed) == (1, 0) and similarity > 0.9999",
    "docs/guides/model.md": 'dw.run(model, "examples/speech.wav").shape == (160, 96)',
    "docs/guides/onnx.md": "samples == [5120, 2560]",
    "docs/guides/pytorch.md": "lengths == [98, 48]",
    "docs/guides/streams.md": "counts == [6, 2]",
    "docs/elementwise.md": "z.tolist() == [[12, 22, 32], [14, 24, 34]] and rest.tolist() == [1, 2]",
    "docs/graphs.md": "total0[0, 0].item() == 4 * 46 * 46 * 64",
    "docs/layers.md": "y.item() == 40007",
    "docs/lengths.md": "out_lengths == [24, 11] and list(map(len, ys)) == [24, 11]",
}


def blocks_of(page):
    return manual.blocks((ROOT / page).read_text(encoding="utf-8"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With examples/, and with `dnnwrap` both on the PATH and where the README installs it."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name, arguments in (("dnnwrap", "-m dnnwrap"), ("python", "")):
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        (programs / name).write_text(script)
        (programs / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def run_python(code, scope):
    lines = code.splitlines()
    for statement in ast.parse(code).body:
        exec(compile(ast.Module([statement], []), "<example>", "exec"), scope)
        said = re.search(r"  # (\([\d, ]+\))$", lines[statement.end_lineno - 1])
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) if said:
                assert tuple(scope[name].shape) == ast.literal_eval(said[1])


def run_sh(code, scope):
    command = ["bash", "-e", "-o", "pipefail", "-c", code]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


def run_yaml(code, scope):
    """Settings, a whole model file, or some keys of one."""
    keys, path = yaml.safe_load(code), Path("example.yaml")
    if set(keys) <= set(settings.NAMES):
        path.write_text(code, encoding="utf-8")
        dw.Runtime.from_yaml(path, device="cpu").close()
        return
    if "format" not in keys:
        conv = {"type": "conv1d", "out_channels": 4, "kernel_size": 1}
        layers = [conv | {"name": name} for name in ("conv", "out", "embed_positions")]
        layers += [conv | {"name": f, "activation": f} for f in keys.get("activations", ())]
        rest = {"format": 1, "input": {"axes": ["time"]}, "layers": layers}
        code += yaml.safe_dump({key: each for key, each in rest.items() if key not in keys})
    path.write_text(code, encoding="utf-8")
    dw.bench(dw.load(path, "random", device="cpu", trust_source=True), 1, 64, repeats=1)


def run_page(blocks):
    scope, runners = (
        {"__name__": "__main__"},
        {"python": run_python, "sh": run_sh, "yaml": run_yaml},
    )
    for block in blocks:
        try:
            for code in block.given:
                run_python(code, scope)
            if block.is_example and not block.why_not:
                runners[block.language](block.code, scope)
        except Exception as error:
            error.add_note(f"in the block at line {block.line}:\n{block.code}")
            raise
    return scope


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(folder, host_compiler, page):
    assert eval(OUTCOMES.get(page, "True"), run_page(blocks_of(page)))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    page = ROOT / page
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_worked_example_is_the_shipped_file():
    shown = [each.code for each in blocks_of("docs/guides/model.md") if each.language == "yaml"]
    assert shown == [(ROOT / "examples" / "separable.yaml").read_text(encoding="utf-8")]


def test_comments_provide_for_a_block_or_leave_it_out(folder):
    page = (
        "<!-- given:\nn = 2\nm = 3\n-->\n<!-- run with: 1000 => 10 -->\n"
        "```python\nn *= m * 1000\n```\n"
        "<!-- not run: needs a GPU -->\n```python\nn = 0\n```\n"
    )
    assert run_page(manual.blocks(page))["n"] == 60


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("- In a list:\n  ```python\n  1 / 0\n  ```", ZeroDivisionError),
        ("```python\nimport numpy\nx = numpy.ones((2, 3))  # (3, 2)\n```", AssertionError),
        ("```sh\ndnnwrap models --jason\ntrue\n```", AssertionError),
        ("```yaml\nspelings: {}\n```", dw.Error),
        ("```sh\n# dnnwrap run --dask ADDRESS\n```", ValueError),
        ("```py\npass\n```", ValueError),
        ("```\ndnnwrap models\n```", ValueError),
        ("    dnnwrap models", ValueError),
        ("<!-- not run: -->\n```python\npass\n```", ValueError),
        ("<!-- not run: needs a GPU -->\nText.\n```python\npass\n```", ValueError),
        ("<!-- run with: 32 => 1 -->\n```python\npass\n```", ValueError),
    ],
)
def test_no_fault_in_a_page_goes_unseen(folder, page, error):
    with pytest.raises(error):
        run_page(manual.blocks(page))
