"""Running programs on one device, one call at a time."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dnnwrap import arrays
from dnnwrap.arrays import View
from dnnwrap.errors import Error
from dnnwrap.planning.plan_cache import PlanCache
from dnnwrap.planning.program import Call, Program
from dnnwrap.planning.protocols import Backend
from dnnwrap.planning.reports import Explanation, Stats, StepReport
from dnnwrap.planning.timing import race
from dnnwrap.settings import Settings


class Executor:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self._lock = threading.Lock()
        self._is_closed = False
        try:
            with self._entered(backend.stream):
                self._plans = PlanCache(backend, settings)
        except BaseException:
            backend.close()
            raise

    def run(self, program: Program, inputs: list[View], out: View | None) -> Any:
        """`out` is on the first input's device. The inputs are on this one or on the host."""
        device, x = self.backend.device, inputs[0]
        for view in inputs:
            if view.device != device:
                return self._run_with_copies(program, inputs, out)
        call, result, address = _prepare(program, inputs, out)
        if 0 not in call.result_shape:
            addresses = [view.address for view in inputs]
            addresses.append(address)
            stream = x.kind.stream(device) if device != arrays.HOST else 0
            # What `_entered` does, without the microseconds that a generator costs.
            with self._lock:
                self._check_open()
                entered = self.backend.enter(stream)
                try:
                    self._plans.get(program, call).run(call, addresses, stream)
                finally:
                    self.backend.leave(stream, entered)
        return result if out else x.kind.finish(result)

    def explain(self, program: Program, inputs: list[View], repeats: int) -> Explanation:
        """Time each stage of a call's plan, and then the whole call `repeats` times."""
        backend = self.backend
        with self._entered(self._stream_of(inputs[0])), ExitStack() as owner:
            inputs = [self._on_device(owner, view) for view in inputs]
            call = program.call(tuple([view.form for view in inputs]))
            start = time.perf_counter()
            plan = self._plans.get(program, call)
            planning = time.perf_counter() - start
            result = backend.allocate(owner, math.prod(call.result_shape) * program.dtype.itemsize)
            own = [*(view.address for view in inputs), result]
            backend.synchronize()
            plan.run(call, own, backend.stream)
            steps = []
            for stage in plan.stages:
                launch = stage.bind(None if stage.is_replayed else call)
                [seconds] = race(backend, [launch], own + plan.addresses, stage.is_replayed)
                facts = (stage.layer, stage.labels, stage.provider, stage.engine, stage.workspace)
                steps.append(StepReport(*facts, seconds))
            times = [
                backend.time(lambda _, stream: plan.run(call, own, stream), own)
                for _ in range(repeats)
            ]
        return Explanation(
            backend.description, steps, plan.arena_bytes, float(np.median(times)), planning
        )

    def stats(self) -> Stats:
        plans = self._plans
        return Stats(
            plans=len(plans),
            plan_hits=plans.hits,
            plan_misses=plans.misses,
            tunings=plans.tuner.tunings,
            arena_bytes=0 if self._is_closed else plans.arena.size,
            arena_allocations=plans.arena_allocations,
        )

    def close(self) -> None:
        with self._entered(self.backend.stream):
            self._is_closed = True
            self._plans.close()
        self.backend.close()

    def _run_with_copies(self, program: Program, inputs: list[View], out: View | None) -> Any:
        x, backend = inputs[0], self.backend
        _check(program, inputs, out)
        stream = self._stream_of(x)
        with self._entered(stream), ExitStack() as owner:
            moved = [self._on_device(owner, view) for view in inputs]
            owner.callback(backend.synchronize)
            on_host = x.device == arrays.HOST
            call, result, address = _prepare(program, moved, None if on_host else out, like=x)
            if 0 not in call.result_shape:
                nbytes = math.prod(call.result_shape) * program.dtype.itemsize
                target = backend.allocate(owner, nbytes) if on_host else address
                addresses = [*(view.address for view in moved), target]
                self._plans.get(program, call).run(call, addresses, stream)
                if on_host:
                    backend.read(target, arrays.at_address(address, (nbytes,), (1,), _BYTE), stream)
        if out and on_host:
            np.copyto(out.host_array(), arrays.view(result).host_array())
        return out.array if out else x.kind.finish(result)

    def _on_device(self, owner: ExitStack, view: View) -> View:
        if view.device == self.backend.device:
            return view
        shape, strides, dtype, _ = view.form
        # Keeping the order of its axes saves a pass on the host.
        order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
        address = self.backend.place(
            owner, np.ascontiguousarray(view.host_array().transpose(order))
        )
        form = (shape, arrays.dense_strides(shape, order), dtype, True)
        return view._replace(device=self.backend.device, address=address, form=form)

    def _stream_of(self, x: View) -> int:
        return self.backend.stream if x.device == arrays.HOST else x.kind.stream(x.device)

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("the runtime is closed. Make a new one.")

    @contextmanager
    def _entered(self, stream: int) -> Iterator[None]:
        with self._lock:
            self._check_open()
            entered = self.backend.enter(stream)
            try:
                yield
            finally:
                self.backend.leave(stream, entered)


_BYTE = np.dtype(np.uint8)


def _check(program: Program, inputs: Sequence[View], out: View | None) -> Call:
    forms = tuple([view.form for view in inputs])
    if out is None:
        return program.call(forms)
    return program.call(forms, out.form, any(out.overlaps(view) for view in inputs))


def _prepare(
    program: Program, inputs: Sequence[View], out: View | None, like: View | None = None
) -> tuple[Call, Any, int]:
    """The checked call, the array that will hold its result, and that array's address."""
    call = _check(program, inputs, out)
    if out:
        return call, out.array, out.address
    x = like or inputs[0]
    return call, *x.kind.empty(x, call.result_shape, call.result_strides, program.dtype)
