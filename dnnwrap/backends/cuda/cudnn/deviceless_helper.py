"""The process that answers deviceless.py, until its connection closes."""

import functools
import json
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

from dnnwrap.backends.cuda.cudnn import engines, library
from dnnwrap.backends.cuda.cudnn.abi import ClusterKnob
from dnnwrap.backends.cuda.cudnn.engines import Engine
from dnnwrap.backends.cuda.cudnn.provider import GENERIC_ENGINE, CudnnProvider
from dnnwrap.base.errors import DeviceError
from dnnwrap.lowering.protocols import Unknown
from dnnwrap.lowering.tasks import Problem

# An engine with clusters sizes its workspace by how many of them run at once, which a description
# does not say: cuDNN 9.19 assumes 36 multiprocessors. Each of these is for one group.
# They cover the most that cuDNN 9.29 asked for over 1,500 random convolutions.
_COUNTER_BYTES = 256
_SHARED_TILE_BYTES = (128 << 10) + 64  # a multiprocessor's largest tile of sums, with its flags


def _serve(connection: Connection, owner: ExitStack) -> None:
    description, settings = connection.recv()
    try:
        provider = CudnnProvider(engines.Profile(owner, description), settings)
    except DeviceError as error:
        connection.send(error)
        return
    multiprocessors = json.loads(description)["multiProcessorCount"]
    connection.send(library.load().version)
    while True:
        try:
            connection.send(_answer(provider, multiprocessors, *connection.recv()))
        except DeviceError as error:
            connection.send(error)


def _answer(
    provider: CudnnProvider,
    multiprocessors: int,
    problem: Problem,
    engine: str | None,
    workspace_limit: int,
) -> list[tuple[str, int, bool]]:
    [task] = problem
    widest_doubt = task.op.groups * multiprocessors * _SHARED_TILE_BYTES

    @functools.cache
    def doubt(name: str) -> int:
        """How far the card's own figure can be from this one."""
        knobs = dict(Engine.named(name).knobs)
        if ClusterKnob.TILE_CGA_M not in knobs:
            return 0
        shares_tiles = knobs.get(ClusterKnob.WORKSPACE, 0) == 0
        return widest_doubt if shares_tiles else task.op.groups * _COUNTER_BYTES

    if engine is None:
        offers = provider.candidates(problem, workspace_limit + widest_doubt)
    else:
        with ExitStack() as owner:
            found = provider.lookup(owner, problem, engine, workspace_limit + widest_doubt)
        offers = [found] if found else []
    offers = [each for each in offers if each.workspace - doubt(each.engine) <= workspace_limit]
    if engine is None and all(
        each.compiles or Engine.named(each.engine).number == GENERIC_ENGINE for each in offers
    ):
        raise Unknown  # engines that compile at run time would compete, and they need the driver
    doubted = ((each.engine, each.workspace, doubt(each.engine)) for each in offers)
    return [(name, min(size + more, workspace_limit), bool(more)) for name, size, more in doubted]


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError), ExitStack() as held:
        _serve(Connection(int(sys.argv[1])), held)
