"""The device memory in which open streams keep their last input rows."""

import weakref
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

from dnnwrap.base import dtypes
from dnnwrap.execution.plan import BoundPlan, Plan
from dnnwrap.execution.plan_source import Aside
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec, TensorType
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Backend
from dnnwrap.ops.movement import Pack


@dataclass(eq=False)
class StreamState:
    """Two blocks in turn, since the rows to keep may overlap those that they come from."""

    pool: "StatePool"
    save: BoundPlan  # copies a table's one segment to an address, as float32
    current: int
    spare: int


class StatePool:
    """A dead stream's memory goes to the next stream: freeing it would wait for the device."""

    def __init__(self, backend: Backend, owner: ExitStack, aside: Aside) -> None:
        self._backend = backend
        self._owner, self._aside = owner, aside
        self._plans: dict[Shape, BoundPlan] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, shape: Shape) -> StreamState:
        size = aligned(TensorSpec(shape, dtypes.FLOAT32).nbytes)
        free = self._free[size]
        address = free.pop() if free else self._backend.allocate(self._owner, 2 * size)
        state = StreamState(self, self.saving_plan(shape), address, address + size)
        weakref.finalize(state, free.append, address)
        return state

    def saving_plan(self, shape: Shape) -> BoundPlan:
        if shape not in self._plans:
            graph, rows = Graph(), TensorSpec(shape, dtypes.FLOAT32)
            x = graph.input(TensorType.static(shape, rows.dtype))
            graph.outputs = [graph.add("stream", Pack(), x)]
            program = Program("stream", graph, [IOSpec("state", "NHWC", ())] * 2)
            signature = Signature(None, (rows._replace(format=MemoryFormat.SEGMENTED), rows))
            with self._aside():
                self._plans[shape] = Plan.untuned(self._backend, program, signature)
        return self._plans[shape]
