"""The device memory in which open streams keep rows between their pushes."""

import weakref
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from dnnwrap.base import dtypes
from dnnwrap.execution.plan import BoundPlan, Plan
from dnnwrap.execution.plan_source import Aside
from dnnwrap.execution.weights import WeightPool
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec, TensorType
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Backend
from dnnwrap.ops.streams import KeepRows

_MOST_KEPT_IDLE = 1 << 20  # bytes of a block


@dataclass(eq=False)
class StreamState:
    """It is free again once this is dead."""

    pool: "StatePool"
    address: int


class _Block(NamedTuple):
    address: int
    owner: ExitStack


class StatePool:
    """Dead streams' memory goes to the next: freeing it would wait for the device.

    A large block is freed by a later call, as `weights` are. A capture has none, and keeps all.
    """

    def __init__(
        self, backend: Backend, owner: ExitStack, aside: Aside, weights: WeightPool | None = None
    ) -> None:
        self._backend, self._aside, self._weights = backend, aside, weights
        self._plans: dict[Shape, BoundPlan] = {}
        self._free: defaultdict[int, list[_Block]] = defaultdict(list)  # by size
        self._blocks = set[_Block]()
        owner.callback(self._close)

    def take(self, nbytes: int) -> StreamState:
        free = self._free[nbytes]
        block = free.pop() if free else self._allocate(nbytes)
        state = StreamState(self, block.address)
        weakref.finalize(state, free.append, block)
        if self._weights and nbytes > _MOST_KEPT_IDLE:
            self._weights.until_dead(state).callback(self._release, free)
        return state

    def keeping_plan(self, frame: Shape) -> BoundPlan:
        """For rows of this shape. It takes a table, and room for that on the device."""
        if frame not in self._plans:
            graph, rows = Graph(), TensorSpec(frame, dtypes.FLOAT32)
            x = graph.input(TensorType.static(frame, rows.dtype))
            graph.outputs = [graph.add("stream", KeepRows(), x)]
            program = Program("stream", graph, [IOSpec("state", "NHWC", ())] * 2)
            signature = Signature(None, (rows._replace(format=MemoryFormat.SEGMENTED), rows))
            with self._aside():
                self._plans[frame] = Plan.untuned(self._backend, program, signature)
        return self._plans[frame]

    def _allocate(self, nbytes: int) -> _Block:
        owner = ExitStack()
        self._blocks.add(block := _Block(self._backend.allocate(owner, nbytes), owner))
        return block

    def _release(self, free: list[_Block]) -> None:
        while free:
            self._blocks.discard(block := free.pop())
            block.owner.close()

    def _close(self) -> None:
        while self._blocks:
            self._blocks.pop().owner.close()
