"""cuDNN's handle on a device."""

import copy
import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dnnwrap.backends.cuda.cudnn.descriptors import Shared
from dnnwrap.backends.cuda.cudnn.library import load


class Handle:
    """`pointer` plans, and runs trials on their stream. Another runs the calls meanwhile."""

    def __init__(self, owner: ExitStack, trial_stream: int = 0) -> None:
        self._library = load()
        self._created = owner.enter_context(ExitStack())
        self.pointer, self._for_calls = self._create(), self._create()
        self._trial_stream = trial_stream
        self._set_stream(self.pointer, trial_stream)
        self.shared = Shared(owner)
        self._spares: list[ctypes.c_void_p] = []
        self._execute = self._library.c.cudnnBackendExecute
        self._stream = 0

    @contextmanager
    def for_a_worker(self) -> Iterator["Handle"]:
        """One to plan with in another thread, since no two may use the same at once."""
        spare = copy.copy(self)
        try:
            spare.pointer = self._spares.pop()
        except IndexError:
            spare.pointer = self._create()
        try:
            yield spare
        finally:
            self._spares.append(spare.pointer)

    def _create(self) -> ctypes.c_void_p:
        library, pointer = self._library, ctypes.c_void_p()
        library.check(library.c.cudnnCreate(ctypes.byref(pointer)), "create a handle")
        self._created.callback(lambda: library.check(library.c.cudnnDestroy(pointer), "destroy it"))
        return pointer

    def _set_stream(self, pointer: ctypes.c_void_p, stream: int) -> None:
        self._library.check(self._library.c.cudnnSetStream(pointer, stream), "set a stream")

    def execute(self, plan: ctypes.c_void_p, variant_pack: ctypes.c_void_p, stream: int) -> None:
        pointer = self._for_calls
        if stream == self._trial_stream:
            pointer = self.pointer
        elif stream != self._stream:
            self._set_stream(pointer, stream)
            self._stream = stream
        if status := self._execute(pointer, plan, variant_pack):
            self._library.check(status, "execute a plan")
