"""The process that answers distant.py, until its connection closes."""

import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

from dnnwrap.backends.cuda.cudnn import engines, library
from dnnwrap.backends.cuda.cudnn.provider import GENERIC_ENGINE, CudnnProvider
from dnnwrap.errors import DeviceError
from dnnwrap.planning.protocols import Unknown
from dnnwrap.planning.tasks import Problem


def _serve(connection: Connection, owner: ExitStack) -> None:
    description, settings = connection.recv()
    try:
        provider = CudnnProvider(engines.Profile(owner, description), settings)
    except DeviceError as error:
        connection.send(error)
        return
    connection.send(library.load().version)
    while True:
        try:
            connection.send(_answer(provider, *connection.recv()))
        except DeviceError as error:
            connection.send(error)


def _answer(
    provider: CudnnProvider, problem: Problem, engine: str | None, workspace_limit: int
) -> list[tuple[str, int]]:
    if engine is not None:
        with ExitStack() as owner:
            found = provider.recall(owner, problem, engine, workspace_limit)
        return [(engine, found.workspace)] if found else []
    offers = provider.candidates(problem, workspace_limit)
    if all(o.compiles or engines.Engine.named(o.engine).number == GENERIC_ENGINE for o in offers):
        raise Unknown  # engines that compile at run time would compete, and they need the driver
    return [(offer.engine, offer.workspace) for offer in offers]


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError), ExitStack() as held:
        _serve(Connection(int(sys.argv[1])), held)
