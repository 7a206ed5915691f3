"""Mappings of bounded size."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, ItemsView
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LRU(Generic[K, V]):
    """Forgets the least recently used. Not thread-safe. `release` gets each value that leaves."""

    def __init__(self, capacity: int, release: Callable[[V], object] = lambda value: None) -> None:
        self._capacity = capacity
        self._release = release
        self._entries: OrderedDict[K, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> ItemsView[K, V]:
        return self._entries.items()

    def get(self, key: K) -> V | None:
        value = self._entries.get(key)
        if value is not None:
            self._entries.move_to_end(key)
        return value

    def add(self, key: K, value: V) -> V:
        """Store the value of a key that `get` has just missed."""
        while len(self._entries) >= self._capacity:
            self._release(self._entries.popitem(last=False)[1])
        self._entries[key] = value
        return value

    def take(self, key: K) -> V:
        """Remove a value without releasing it."""
        return self._entries.pop(key)

    def clear(self, where: Callable[[K], bool] = lambda key: True) -> None:
        for key in [key for key in self._entries if where(key)]:
            self._release(self._entries.pop(key))


class Memo(OrderedDict[K, V]):
    """For values that are cheap to make again. It is safe between threads without a lock."""

    def __init__(self, capacity: int = 256) -> None:
        super().__init__()
        self._capacity = capacity

    def remember(self, key: K, value: V) -> V:
        self[key] = value
        if len(self) > self._capacity:
            self.popitem(last=False)
        return value
