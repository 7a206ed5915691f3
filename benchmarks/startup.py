"""From a safetensors file to the first result, in a new process where CUDA has already started."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

import dnnwrap as dw
from benchmarks import lengths, weights
from benchmarks.contenders import OURS, reference
from benchmarks.lengths import Figure
from benchmarks.peers import eager, networks
from benchmarks.peers.tensors import Forward, State, Tensor
from benchmarks.workloads import FLOAT16, NETWORKS, Workload

_NETWORK_MODELS = {each.model for each in NETWORKS}


def figures(workload: Workload, device: str = "cuda") -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.safetensors")
        weights.save(workload.model, FLOAT16.dtype, path)

        def run(who: str) -> dict[str, float]:
            arguments = (who, workload.model, path, device, *workload.shape)
            command = [sys.executable, "-m", __name__, *map(str, arguments)]
            # NVRTC has a cache of its own, in the driver's.
            caches = {name: f"{folder}/{name}" for name in ("DNNWRAP_CACHE_DIR", "CUDA_CACHE_PATH")}
            return json.loads(subprocess.check_output(command, env=os.environ | caches))

        empty, warm, theirs = run(OURS), run(OURS), run("eager")
    yield Figure("with an empty store, s", empty["seconds"], theirs["seconds"])
    yield Figure("with a warm store, s", warm["seconds"], theirs["seconds"])
    yield Figure("of which opening the device, s", warm["opening"])
    yield Figure("of which loading, s", warm["loading"], theirs["loading"])
    yield Figure("then tunings", warm["tunings"])
    yield Figure("then entries compiled", warm["entries"] - empty["entries"])


def _ours(name: str, path: str, x: Tensor) -> dict[str, float]:
    start, runtime = _now(x), dw.Runtime(x.device.type)
    opened, model = _now(x), dw.load(name, path, FLOAT16.dtype, runtime)
    loaded, y = _now(x), model(x)
    end, state = _now(x), _state(path, x)
    if name in _NETWORK_MODELS:
        lengths.check(y[:1], *reference(name, state, x[:1], FLOAT16))
    else:
        lengths.check(y, _forward(name, state)(x))
    return {
        **{"seconds": end - start, "opening": opened - start, "loading": loaded - opened},
        "tunings": runtime.stats().tunings,
        "entries": sum(group.entries for group in runtime.store.contents()),
    }


def _theirs(name: str, path: str, x: Tensor) -> dict[str, float]:
    start, state = _now(x), _state(path, x)
    loaded = _now(x)
    _forward(name, state)(x)
    return {"seconds": _now(x) - start, "loading": loaded - start}


def _state(path: str, x: Tensor) -> State:
    return {key: each.to(x.device).to(x.dtype) for key, each in load_file(path).items()}


def _forward(name: str, state: State) -> Forward:
    return (networks if name in _NETWORK_MODELS else eager).forward(name, state)


def _now(x: Tensor) -> float:
    """Once the work on its device has ended."""
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def _first_result(who: str, name: str, path: str, device: str, *shape: str) -> dict[str, float]:
    x = lengths.random(*map(int, shape), device=device)
    return (_ours if who == OURS else _theirs)(name, path, x)


if __name__ == "__main__":
    print(json.dumps(_first_result(*sys.argv[1:])))
