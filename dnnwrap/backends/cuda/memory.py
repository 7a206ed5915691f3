"""A GPU's arenas, neither of which moves."""

from contextlib import ExitStack

from dnnwrap.backends.cuda import driver
from dnnwrap.base.settings import format_size
from dnnwrap.lowering.protocols import OutOfMemory


class MappedArena:
    """It grows by mapping memory into addresses reserved at the start."""

    def __init__(self, owner: ExitStack, device: int, limit: int) -> None:
        self._device = device
        self._page = driver.page_size(device)
        self.address = driver.reserve_addresses(owner, self._whole_pages(max(limit, 1)))
        self.size = 0
        self._mappings = owner.enter_context(ExitStack())

    def grow(self, size: int) -> None:
        mapped, wanted = self._whole_pages(self.size), self._whole_pages(size)
        if wanted > mapped:
            with ExitStack() as owner:  # so that a failure leaves nothing half mapped
                driver.map_memory(owner, self._device, self.address + mapped, wanted - mapped)
                self._mappings.enter_context(owner.pop_all())
        self.size = size

    def _whole_pages(self, nbytes: int) -> int:
        return -(-nbytes // self._page) * self._page


class FixedArena:
    """For a GPU without virtual memory management. The first growth allocates all of it."""

    def __init__(self, owner: ExitStack, limit: int) -> None:
        self._owner = owner.enter_context(ExitStack())
        self._limit = limit
        self.address = self.size = 0

    def grow(self, size: int) -> None:
        if size > self.size:
            try:
                self.address = driver.allocate(self._owner, self._limit)
            except OutOfMemory as error:
                raise OutOfMemory(
                    "the GPU is out of memory. It has no virtual memory management, so an arena "
                    f"takes all of its {format_size(self._limit)} at once. {driver.MAKE_ROOM}"
                ) from error
            self.size = self._limit
