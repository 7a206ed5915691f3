"""Our models of a graph's regions, and whether the weights that they copied still hold."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dnnwrap import pickling
from dnnwrap.base import arrays
from dnnwrap.base.arrays import HOST
from dnnwrap.base.errors import Error
from dnnwrap.execution.checksums import Checksums
from dnnwrap.nn.model import Model
from dnnwrap.runtime import Runtime
from dnnwrap.torch.aten.nodes import Tensor
from dnnwrap.torch.aten.regions import Region

ORIGIN = "a PyTorch module"

# After 16 copies in a row that each served under 32 calls, it waits 64 calls, then 128, and so on.
_FREE_REBUILDS, _REPAYING_USES, _FIRST_WAIT = 16, 32, 64
# A module that is traced again keeps its plans, and one copy of its weights on the device.
_models: weakref.WeakValueDictionary[object, Model] = weakref.WeakValueDictionary()


class Backoff:
    """For work that takes as long as many calls. While it is wasted, it waits ever longer."""

    def __init__(self) -> None:
        self._wasted = self._refused = self.uses = 0  # of the last piece of that work

    def allows(self) -> bool:
        owed = self._wasted - _FREE_REBUILDS
        self._refused += 1
        return owed < 0 or self.uses >= _REPAYING_USES or self._refused > _FIRST_WAIT << owed

    def spend(self) -> None:
        self._wasted = 0 if self.uses >= _REPAYING_USES else self._wasted + 1
        self._refused = self.uses = 0


class Binding:
    """For one set of tensors at their present addresses, and one runtime."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        runtime: Runtime,
        frozen: bool,
        on_death: Callable[..., Any],
    ) -> None:
        self.models: dict[int, Model] = {}  # by region
        self.left: dict[int, str] = {}  # why PyTorch runs the others
        self._runtime = runtime
        # Other values could come to lie at the address of a storage that has died.
        self._storages = [weakref.ref(each.untyped_storage(), on_death) for each in weights]
        self._versions, self._frozen = _versions(weights), frozen
        views = [] if frozen else [*map(arrays.view, weights)]
        self._checksums = []
        for device in {view.device for view in views}:
            executor = None if device == HOST else runtime.executor_for(device)
            own = [view for view in views if view.device == device]
            self._checksums.append((Checksums(executor, own, _stream(device)), device))

    def build(self, name: str, regions: Sequence[Region], arguments: Sequence[Any]) -> None:
        for index, region in enumerate(regions):
            results = list(region.outputs.values())
            try:
                model = region.builder.model(name, results, arguments, self._runtime, ORIGIN)
            except Error as error:
                self.left[index] = str(error)
            else:
                key = pickling.fingerprint(model), model.interface.results, self._runtime
                self.models[index] = _models.setdefault(key, model)

    def start_check(self, weights: Sequence[Tensor]) -> Callable[[], bool]:
        """A test of whether they have changed, to be called once the work has been launched."""
        if self._frozen:
            return lambda: _versions(weights) != self._versions
        tests = [each.start(_stream(device)) for each, device in self._checksums]
        return lambda: any(test() for test in tests)


def _stream(device: int) -> int:
    return 0 if device == HOST else torch._C._cuda_getCurrentRawStream(device)


def _versions(weights: Sequence[Tensor]) -> list[int]:
    return [0 if each.is_inference() else each._version for each in weights]
