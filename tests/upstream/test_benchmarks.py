import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmarks_run_and_check_their_results(tmp_path):
    saved = tmp_path / "rows.json"
    options = ["wenet.chunk", "layer.linear.b1", "--device", "cpu", "--precision", "float32"]
    command = [sys.executable, "-m", "benchmarks", *options, "--json", saved]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    rows = json.loads(saved.read_text())["contests"]
    assert [list(row["microseconds"]) for row in rows] == [["dnnwrap", "eager"]] * 2
    assert all(0 < error < 1e-5 for row in rows for error in row["errors"].values())
