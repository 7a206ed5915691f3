"""A provider with knobs whose times are made up, and one problem for it."""

import json
import re
import threading
from dataclasses import replace

import numpy as np

import dnnwrap as dw
from dnnwrap.lowering.protocols import Space
from dnnwrap.ops.conv import Conv
from tests import reference
from tests.chains import chain

X = reference.normal(np.random.default_rng(0), (1, 6, 5, 4))
WEIGHT = reference.normal(np.random.default_rng(1), (3, 4, 3, 3))
EXPECTED = reference.conv2d(X.transpose(0, 3, 1, 2), WEIGHT).transpose(0, 2, 3, 1)
FIRST, BEST = "toy(a=0,b=0)", "toy(a=5,b=3)"
MODEL = """
format: 1
input: {axes: [time, channels], channels: 16}
layers: [{type: conv1d, name: conv, out_channels: 16, kernel_size: 3, bias: false}]
"""


class Toy:
    """Fastest at a=5, b=3. With a=1 it is faster still, and wrong; b=7 is invalid."""

    name = "kernels"

    def __init__(self):
        self.built, self.threads, self.last_run, self.cost = [], set(), None, None
        self.wrong, self.broken, self.compiling = r"a=1,", r"never", r"never"
        self.failure, self.validate = None, lambda stream: None
        self.serialize, self.restored, self.workspace = None, [], 16

    def candidates(self, problem, workspace_limit):
        return list(filter(None, [self.lookup(None, problem, FIRST, workspace_limit)]))

    def precompile(self, problems, workspace_limit):
        pass

    def space(self, problem, engine):
        if not (named := re.fullmatch(r"(\w+)\(a=(\d),b=(\d)\)", engine)):
            return None
        setting = {"a": int(named[2]), "b": int(named[3])}
        return Space(
            {"a": range(8), "b": range(8)}, setting, (named[1] + "(a={a},b={b})").format_map
        )

    def lookup(self, owner, problem, engine, workspace_limit):
        space = self.space(problem, engine)
        if not space or space.setting["b"] == 7 or [type(task.op) for task in problem] != [Conv]:
            return None
        is_wrong, (a, b) = re.search(self.wrong, engine), space.setting.values()

        def launch(tensors, run):
            if self.failure:
                raise self.failure
            run()
            tensors.y[...] += bool(is_wrong)
            self.last_run, self.cost = engine, 0.1 if is_wrong else 1 + abs(a - 5) + abs(b - 3)

        def build(owner, saved=None):
            (self.restored if saved else self.built).append(engine)
            self.threads.add(threading.current_thread())
            if re.search(self.broken, engine):
                raise dw.DeviceError("it does not compile")
            return replace(candidate.build(owner), validate=self.validate, serialize=self.serialize)

        candidate = replace(chain(problem, engine, launch), workspace=self.workspace)
        restore = build if re.search(self.compiling, engine) else None
        return replace(candidate, build=build, compiles=True, restore=restore)


def records(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def engines(log):
    return [record["engine"] for record in records(log)]
