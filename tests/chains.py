"""A provider for the CPU that runs any chain of tasks as one candidate, rightly or not."""

from contextlib import ExitStack

import numpy as np

from dnnwrap.backends.cpu.provider import NumPyProvider
from dnnwrap.base import arrays
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.protocols import NO_SLOT, Candidate, Executable

_candidates = NumPyProvider().candidates  # as they are before any test patches them


class Tensors:
    """What a fault can reach, in one launch."""

    def __init__(self, problem, places, addresses, workspace_slot):
        self.problem, self.places, self.addresses = problem, places, list(addresses)
        self.workspace = arrays.at_address(addresses[workspace_slot], (4,), (1,), np.dtype("f4"))

    def of(self, index, role):
        task, (slot, shape, strides, _) = self.problem[index], self.places[index][role]
        address = self.addresses[slot]
        if task.is_segmented(role):
            piece = segment_table.read(address)[1][0].segment
            address = piece.source if role == "x" else piece.target
        return arrays.at_address(address, shape, strides, task.operands[role].dtype)

    @property
    def y(self):
        return self.of(-1, "y")


def chain(problem, engine="chain", fault=None, skip=None, verify=None):
    """`fault(tensors, run)` stands in for the launch. The task at `skip` is left out."""

    def bind(places, workspace_slot):
        def launch(addresses, stream):
            tensors = Tensors(problem, places, addresses, workspace_slot)
            (fault or (lambda _, run: run()))(tensors, lambda: _run(tensors, skip))

        return launch

    return Candidate("kernels", engine, 16, lambda owner: Executable(bind, verify))


def _run(tensors, skip):
    addresses, held = list(tensors.addresses), []

    def new_slot(nbytes):
        held.append(np.full(nbytes, 0x77, np.uint8))
        addresses.append(held[-1].ctypes.data)
        return len(addresses) - 1

    # A plan has one table, so a fused kernel may take it from any of its tasks.
    table = next((each["table"] for each in tensors.places if "table" in each), None)
    link = None
    for index, (task, given) in enumerate(zip(tensors.problem, tensors.places, strict=True)):
        places = {role: table if role == "table" else place for role, place in given.items()}
        if "x" in places and places["x"].slot == NO_SLOT:
            places["x"] = places["x"]._replace(slot=link)
        if places["y"].slot == NO_SLOT:
            link = new_slot(task.y.nbytes) if "x" in places else link
            places["y"] = places["y"]._replace(slot=link)
        [part] = _candidates((task,), 1 << 24)
        with ExitStack() as owner:
            launch = part.build(owner).bind([places], new_slot(part.workspace + 8))
            if index != skip:
                launch(addresses, 0)
