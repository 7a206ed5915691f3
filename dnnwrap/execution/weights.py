"""What a device holds for programs and their weights, for as long as those live."""

import weakref
from collections import deque
from contextlib import ExitStack

from dnnwrap.base.refcount import RefCounted
from dnnwrap.ir.graph import Stored
from dnnwrap.lowering.protocols import Backend


class WeightPool:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # A program or a weight can die in any thread, so what it holds is freed by a later call.
        self.dead: deque[weakref.ref[object]] = deque()
        self._held: dict[weakref.ref[object], RefCounted] = {}
        self._addresses: weakref.WeakKeyDictionary[Stored, int] = weakref.WeakKeyDictionary()

    def locate(self, stored: Stored) -> int:
        """Its address, to which it is copied the first time."""
        if stored not in self._addresses:
            self._addresses[stored] = self._backend.place(self.until_dead(stored), stored.data)
        return self._addresses[stored]

    def lend(self, owner: ExitStack, stored: Stored) -> int:
        """As `locate`, but it stays at this address until `owner` closes."""
        address = self.locate(stored)
        self._held[weakref.ref(stored)].hold(owner)
        return address

    def holds(self, value: object) -> bool:
        return weakref.ref(value) in self._held

    def until_dead(self, value: object) -> ExitStack:
        """A stack that is closed once `value` is dead."""
        return self._held.setdefault(weakref.ref(value, self.dead.append), RefCounted()).stack

    def free_the_dead(self) -> None:
        """Once no launch can read it."""
        while self.dead:
            self._held.pop(self.dead.popleft()).close()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
