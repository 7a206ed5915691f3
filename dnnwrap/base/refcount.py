"""Device resources that may have to outlive their first owner."""

from contextlib import ExitStack


class RefCounted:
    """What is entered on `stack` is released once its maker and every holder have closed."""

    def __init__(self, stack: ExitStack | None = None) -> None:
        self.stack = stack or ExitStack()
        self._holders = 1

    def hold(self, owner: ExitStack) -> None:
        self._holders += 1
        owner.callback(self.close)

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.stack.close()
