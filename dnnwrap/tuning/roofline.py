"""The least time that a problem can take, from two ceilings measured on the device itself."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.settings import Settings
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.protocols import Backend, Priority
from dnnwrap.lowering.tasks import Problem, Task, is_link, is_shortcut
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import Copy
from dnnwrap.tuning.autotune import autotune
from dnnwrap.tuning.reports import Ceilings
from dnnwrap.tuning.store import Store

# In channels. The first makes a product that hides its launch, and a copy that no cache holds.
_WIDTHS = (*(base >> shift for shift in range(10) for base in (4096, 3072)), 1)
_NOT_TRAFFIC = ("table", "positions")  # of which little need be read, or none


def multiply_adds(problem: Problem) -> int:
    return sum(math.prod(task.y.shape) * task.op.fan_in for task in problem)


def least_bytes(problem: Problem) -> int:
    """Each operand once. A link between tasks moves nothing, and nor does filling a halo."""
    total = 0
    for index, task in enumerate(problem):
        for role, spec in () if task.op.is_in_place else task.operands.items():
            is_on_chip = is_link(problem, index, role) or is_shortcut(problem, index, role)
            if is_on_chip or role in (*_NOT_TRAFFIC, *task.op.scratch):
                continue
            shape = _part_read(task) if role == "x" else spec.shape
            total += math.prod(shape) * spec.dtype.itemsize
    return total


def _part_read(task: Task[Any]) -> Shape:
    """A stride that is longer than its window passes over some of x."""
    rows, columns = (
        min(size, rule(size) * window.size)
        for window, rule, size in zip(
            task.op.windows(), task.op.rules(), task.shape[1:3], strict=True
        )
    )
    return task.shape._replace(rows=rows, columns=columns)


def floor_seconds(problem: Problem, ceilings: Ceilings) -> float:
    arithmetic = multiply_adds(problem) / (ceilings.multiply_adds_per_second or math.inf)
    return max(arithmetic, least_bytes(problem) / (ceilings.bytes_per_second or math.inf))


class Roofline:
    """Measures a device's ceilings once, in temporary memory, and keeps them in the store."""

    def __init__(self, backend: Backend, settings: Settings, store: Store) -> None:
        self._backend = backend
        self._settings = settings
        self._store = store
        self._workspace = min(settings.workspace_limit, settings.arena_limit // 4)
        self._seconds: dict[Task[Any], float] = {}

    def ceilings(self, dtype: DType) -> Ceilings:
        single = dtypes.FLOAT32  # on a CPU, a copy of halves is bound by converting them
        copy = self._largest(lambda n: Task(Copy(single), Shape(1, 4 * n, 1, n), single))
        product = self._largest(lambda n: Task(Conv(n, n), Shape(1, 2 * n, 1, n), dtype))
        rate = multiply_adds((product,)) / self._time(product)
        bandwidth = least_bytes((copy,)) / self._time(copy)
        return Ceilings(bandwidth or None, rate or None)

    def _largest(self, task_of: Callable[[int], Task[Any]]) -> Task[Any]:
        room = min(self._settings.arena_limit - self._workspace, self._backend.trial_limit)
        tasks = [task_of(width) for width in _WIDTHS]
        return next((task for task in tasks if least_bytes((task,)) <= room), tasks[-1])

    def _time(self, task: Task[Any]) -> float:
        if task not in self._seconds:
            self._seconds[task] = self._stored_or_measured(task)
        return self._seconds[task]

    def _stored_or_measured(self, task: Task[Any]) -> float:
        identity, settings = self._backend.identity, self._settings
        # A search is offered more candidates.
        key = (identity, settings.allow_tf32, settings.tune == "search", self._workspace, task)
        with suppress(ValueError):
            if (seconds := float(self._store.read("ceiling", key) or b"")) > 0:
                return seconds
        seconds = self._measure(task)
        if math.isfinite(seconds):
            what = f"{task.dtype} arithmetic" if task.op.convolves else "bandwidth"
            self._store.write("ceiling", key, f"{what} on {identity[0]}", repr(seconds).encode())
        return seconds

    def _measure(self, task: Task[Any]) -> float:
        """The fastest candidate's seconds. A ceiling is the device's, so no provider is barred."""
        backend, settings, problem = self._backend, self._settings, (task,)
        offers = [
            offer
            for provider in backend.providers
            for offer in provider.candidates(problem, self._workspace)
            if offer.priority is not Priority.LAST_RESORT
        ]
        offers = [offer for offer in offers if not offer.restore] or offers  # these are slow
        if not offers:
            return math.inf
        ranked, _ = autotune(backend, settings, problem, True, offers, is_timed=True)
        return ranked[0].seconds if ranked else math.inf
