"""Who may use a device when. A warm call needs only `running`, which nothing slow holds."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dnnwrap.base.errors import closed_error
from dnnwrap.execution.staging import Staging
from dnnwrap.lowering.protocols import Backend


class DeviceLocks:
    """They are taken in this order, after any staging buffer.

    - `passes` guards what the passes over a long item leave for each other.
    - `planning` guards the tuner and the backend's own stream. No plan is freed without it.
    - `running` guards the arena and the cached plans.

    Each method is for a call that holds `running` once, and has entered the backend.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self.is_closed = backend, False
        self.call: tuple[int, Any] = backend.stream, None  # its stream, and what `enter` gave it
        self.renew()

    def renew(self) -> None:
        """As after a fork, which no thread that held one survives."""
        # Re-entrant, since the collector may close a dead runtime in a thread that holds one.
        self.passes, self.planning, self.running = (threading.RLock() for _ in range(3))
        self.staging = Staging(self._backend)

    @contextmanager
    def released(self) -> Iterator[None]:
        """Other calls run meanwhile, and the block must not use the backend."""
        stream, entered = self.call
        self._backend.leave(stream, entered)
        self.running.release()
        try:
            with self.staging.aside():
                yield
        finally:
            self.running.acquire()
            if self.is_closed:
                raise closed_error()
            self.call = stream, self._backend.enter(stream)

    @contextmanager
    def holding(self, lock: threading.RLock) -> Iterator[None]:
        """One of the other two. Calls run while this one waits for it."""
        with ExitStack() as owner:
            if lock.acquire(blocking=False):
                owner.callback(lock.release)
            else:
                with self.released():
                    owner.enter_context(lock)
            yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For planning, compiling and tuning, which may use the backend. Calls run meanwhile."""
        with self.holding(self.planning), self.released(), self._backend.apart_from_streams():
            yield

    def drain(self) -> None:
        """Wait for every call so far, since each one's stream follows the last one's."""
        self._backend.wait(self.call[0])
