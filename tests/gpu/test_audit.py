"""An audit on a machine that has a GPU."""

import subprocess
import sys

import dnnwrap as dw

SCRIPT = """
import dnnwrap as dw
from cuda.bindings import driver as cu

dw.save_profile({path!r})
here, saved = (dw.audit("wenet-conv2d4", 2, 100, "float16", each) for each in (None, {path!r}))
assert here.rows == saved.rows and here.worst.workspace_bytes < 64 << 20
status, _, is_active = cu.cuDevicePrimaryCtxGetState(0)
assert not status and not is_active
"""


def test_it_makes_no_context_and_a_saved_profile_gives_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNWRAP_CACHE_DIR", str(tmp_path))
    script = SCRIPT.format(path=str(tmp_path / "gpu.yaml"))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_smaller_workspace_limit_changes_the_engine_that_runs(tmp_path):
    def steps(limit):
        settings = {"providers": "cudnn", "tune": "heuristic", "workspace_limit": limit}
        with dw.Runtime("cuda", cache_dir=tmp_path, **settings) as runtime:
            return dw.explain(dw.load("wenet-conv2d4", "random", "float16", runtime), 8, 1000).steps

    roomy = max(steps("64MiB"), key=lambda step: step.workspace_bytes)
    tight = [step for step in steps(roomy.workspace_bytes - 1) if step.layer == roomy.layer]
    assert tight[0].provider == roomy.provider == "cudnn" and tight[0].engine != roomy.engine
    assert tight[0].workspace_bytes < roomy.workspace_bytes
