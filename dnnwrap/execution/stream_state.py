"""The device memory in which open streams keep their last input rows."""

import weakref
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

from dnnwrap.base import dtypes
from dnnwrap.execution.plan import Plan
from dnnwrap.ir.ops import Shape
from dnnwrap.lowering.fusion_options import FusionGroup, Selection
from dnnwrap.lowering.memory_plan import MemoryPlan, aligned
from dnnwrap.lowering.program import Program
from dnnwrap.lowering.protocols import Backend
from dnnwrap.lowering.schedule import Buffer, ScheduleItem
from dnnwrap.lowering.tasks import PackTask


@dataclass(eq=False)
class StreamState:
    """Two blocks in turn, since the rows to keep may overlap those that they come from."""

    pool: "StatePool"
    keeper: Plan  # copies a round's one piece to an address, as float32
    current: int
    spare: int


class StatePool:
    """A dead stream's memory goes to the next stream: freeing it would wait for the device."""

    def __init__(self, backend: Backend, owner: ExitStack) -> None:
        self._backend = backend
        self._owner = owner
        self._keepers: dict[Shape, Plan] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, program: Program) -> StreamState:
        task = _task(program)
        size = aligned(task.operands()["y"].nbytes)
        free = self._free[size]
        address = free.pop() if free else self._backend.allocate(self._owner, 2 * size)
        history = StreamState(self, self.keeper(program), address, address + size)
        weakref.finalize(history, free.append, address)
        return history

    def keeper(self, program: Program) -> Plan:
        task = _task(program)
        if task.shape not in self._keepers:
            specs = task.operands()
            buffers = {role: Buffer(specs[role], slot) for slot, role in enumerate(("x", "y"))}
            run = FusionGroup((ScheduleItem("stream", ("keep",), task, buffers),))
            offers = (each.candidates(run.problem, 0) for each in self._backend.providers)
            choice = Selection(run, next(offer for some in offers for offer in some))
            plan = Plan(
                self._backend, [choice], MemoryPlan([run], [0]), 0, len(buffers), lambda stored: 0
            )
            self._owner.callback(plan.close)
            self._keepers[task.shape] = plan
        return self._keepers[task.shape]


def _task(program: Program) -> PackTask:
    rows = program.graph.reach().longest_span(1)
    shape = program.packed_signature(1).inputs[0].shape._replace(rows=rows)
    return PackTask(shape, dtypes.FLOAT32, unit=rows)
