"""From loading a model to its first result, in a new process where CUDA has already started."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

import dnnwrap as dw
from benchmarks import lengths
from benchmarks.lengths import Figure
from benchmarks.peers import eager
from benchmarks.workloads import WORKLOADS


def figures(workload: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:

        def run(who: str) -> dict[str, float]:
            command = [sys.executable, "-m", __name__, workload, who]
            environment = os.environ | {"DNNWRAP_CACHE_DIR": cache}
            return json.loads(subprocess.check_output(command, env=environment))

        empty, warm, theirs = run("dnnwrap"), run("dnnwrap"), run("pytorch")
    yield Figure("with an empty store, s", empty["seconds"], theirs["seconds"])
    yield Figure("with a warm store, s", warm["seconds"], theirs["seconds"])
    yield Figure("then tunings", warm["tunings"])
    yield Figure("then entries compiled", warm["entries"] - empty["entries"])


def _first_result(workload: str, who: str) -> dict[str, float]:
    [chosen] = [each for each in WORKLOADS if each.name == workload]
    x = lengths.random(*chosen.shape)
    torch.cuda.synchronize()
    start, runtime = time.perf_counter(), dw.Runtime()
    model, state = lengths.load(chosen.model, runtime)
    theirs = eager.forward(chosen.model, state)
    y = model(x) if who == "dnnwrap" else theirs(x)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    lengths.check(y, theirs(x))
    entries = sum(group.entries for group in runtime.store.contents())
    return {"seconds": seconds, "tunings": runtime.stats().tunings, "entries": entries}


if __name__ == "__main__":
    print(json.dumps(_first_result(*sys.argv[1:])))
