"""The probe of cuDNN's engines, with our direct convolution in an engine's place."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

import dnnwrap as dw
from dnnwrap.backends import devices
from dnnwrap.base.dtypes import BFLOAT16, FLOAT16
from dnnwrap.base.settings import Settings
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Rejected
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import Copy
from dnnwrap.tuning.benchmark_inputs import BenchmarkInputs

SHAPE, CONV = Shape(2, 5, 6, 12), Conv(12, 8, Window(3, 1, 1, 0, 1), Window(2, 2, 2, 0, 2))


class Bench:
    def __init__(self, backend, owner):
        self.backend, self.owner = backend, owner

    def built(self, task, engine):
        return self.backend.providers[0].lookup(self.owner, (task,), engine, 0).build(self.owner)

    def probe(self, task, bind):
        trial = BenchmarkInputs(self.backend, self.owner, (task,), 0)
        launch = bind(trial.tensors, trial.workspace_slot)
        for _ in range(2):  # it must leave the trial fit for the next candidate
            self.backend._probe.check(task, launch, trial.tensors[0], trial.addresses, False)


@pytest.fixture
def bench(gpu):
    backend = devices.open_backend(
        0, Settings.parse({"providers": ["kernels"]}), dw.Runtime().store
    )
    with ExitStack() as owner:
        owner.callback(backend.close)
        owner.callback(backend.leave, backend.stream, backend.enter(backend.stream))
        yield Bench(backend, owner)


@pytest.mark.parametrize(
    ("shape", "conv", "early", "late"),
    [
        (SHAPE, CONV, Epilogue(), Epilogue(bias=True)),
        (SHAPE, CONV, Epilogue(), Epilogue(False, True, "relu")),
        (SHAPE, CONV, Epilogue(bias=True), Epilogue(residual=True)),
        (Shape(1, 1, 1, 8192), Conv(8192, 8), Epilogue(), Epilogue(bias=True)),
    ],
)
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_the_probe_refuses_a_sum_that_is_rounded_early(bench, dtype, shape, conv, early, late):
    task = Task(conv, shape, dtype, replace(late, bias=early.bias or late.bias))
    bench.probe(task, bench.built(task, "direct").bind)
    first = bench.built(replace(task, epilogue=early), "direct")
    finishing = Task(Copy(dtype), task.y.shape, dtype, late)
    second = bench.built(finishing, "move_vectors")

    def apart(tensors, slot):
        launches = (
            first.bind(tensors, slot),
            second.bind([tensors[0] | {"x": tensors[0]["y"]}], slot),
        )
        return lambda addresses, stream: [launch(addresses, stream) for launch in launches]

    with pytest.raises(Rejected, match="rounds its sums before it adds the"):
        bench.probe(task, apart)
