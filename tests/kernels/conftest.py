"""These run on a GPU and in the emulator, each time with one of our kernels made to win."""

import os
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.kernels import provider
from dnnwrap.ops.conv import Conv
from tests import emulator

FOR_SM_90 = {"hopper_gemm", "narrow_gemm", "residual_unit", "split_gemm"}
FOR_SM_90 |= {"attentive_stats", "separable", "stem_gemm", "stem_separable"}
FIXED = [family for family in provider.FAMILIES if not family.is_tunable]


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """One folder for all of xdist's workers, so that each kernel is built once."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "emulator"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="module", params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, builds):
    with ExitStack() as owner:
        if request.param == "emulator":
            if not shutil.which("g++") and "cudnn" not in request.config.getoption("--require"):
                pytest.skip("the emulator needs g++")
            owner.enter_context(emulator.installed(builds))
        driver.device_count()
        yield driver.device_facts(0)


@pytest.fixture
def on_gpu(gpu):
    """Copies an array there, with its strides."""
    if gpu is emulator.GPU:
        return lambda array: array.copy("K").view(emulator.DeviceArray)
    import cupy

    def copy(array):
        order = np.argsort([-stride for stride in array.strides], kind="stable")
        dense = cupy.array(array.transpose(order), order="C")
        return dense.transpose(np.argsort(order).tolist())

    return copy


class Forced:
    """Stands in for the choice: a family runs wherever it can, and `engines` lists its offers."""

    def __init__(self, gpu, patch):
        self.engines = set()
        self._gpu, self._patch = gpu, patch

    def runtime(self, name, rng=None, knobs=None, offer=0, **settings):
        """One of its offers or, with `rng`, any setting that it accepts with these knobs."""
        [family] = [each for each in provider.FAMILIES if each.name == name]
        if name in FOR_SM_90 and self._gpu.capability != (9, 0):
            pytest.skip(f"{name} is for sm_90")

        # On sm_90 it would stand back for hopper_gemm.
        rated = self._gpu._replace(capability=(8, 0)) if name == "tensor_gemm" else self._gpu

        def offers(problem):
            if rng is None:
                return family.offers(problem, rated)[offer:][:1]
            pinned = {name: [value] for name, value in (knobs or {}).items()}
            drawn = {
                knob.field: rng.choice(pinned.get(name, knob.values), 500).tolist()
                for name, knob in family.knobs.table.items()
            }
            for values in zip(*drawn.values(), strict=True):
                setting = family.knobs.fields(**dict(zip(drawn, values, strict=True)))
                if family.build(problem, self._gpu, setting):
                    label = family.knobs.label(family.knobs.setting(setting))
                    return [family.offer(problem, self._gpu, label)]
            return []

        def candidates(kernels, problem, limit):
            found = [each for each in offers(problem) if each.workspace <= limit]
            self.engines.update(each.engine for each in found)
            # A pack that convolves could tie with the family's route.
            is_rival = len(problem) > 1 and isinstance(problem[1].op, Conv)
            if not found and not is_rival:
                found = [offer for each in FIXED for offer in each.offers(problem, self._gpu)]
            return [kernels._candidate(each) for each in found if each.workspace <= limit]

        self._patch.setattr(provider.KernelProvider, "candidates", candidates)
        return dw.Runtime("cuda", providers=["kernels"], tune="heuristic", **settings)

    @staticmethod
    def fused(runtime, name):
        """What each of a family's launches does, in all the plans so far."""
        steps = (step for _, plan in runtime.executor().plans._plans.items() for step in plan.items)
        return {", ".join(step.labels) for step in steps if step.engine.startswith(name)}


@pytest.fixture
def forced(gpu, monkeypatch):
    return Forced(gpu, monkeypatch)
