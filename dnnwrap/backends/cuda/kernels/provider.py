"""Our kernels as candidates."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from dnnwrap.backends.cuda.compiler import Loader
from dnnwrap.backends.cuda.kernels import (
    depthwise,
    direct,
    fill_gaps,
    float_gemm,
    group_norm,
    layer_norm,
    move,
    one_channel,
    pack,
    per_vector,
    unpack,
)
from dnnwrap.backends.cuda.kernels.offer import Offer
from dnnwrap.graph.ops import Shape
from dnnwrap.planning.protocols import Candidate, Launch, Operation, Place, Places
from dnnwrap.planning.tasks import Problem

_MODULES = (
    *(move, pack, unpack, fill_gaps, one_channel, float_gemm, depthwise, direct),
    *(per_vector, layer_norm, group_norm),
)


def offers(problem: Problem) -> list[Offer]:
    return [offer for module in _MODULES for offer in module.offers(problem)]


def source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.cu*"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class KernelProvider:
    name = "kernels"

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        return [self._candidate(o) for o in offers(problem) if o.workspace <= workspace_limit]

    def recall(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        for module in _MODULES:
            for offer in module.offers(problem):
                if offer.engine == engine:
                    return self._candidate(offer) if offer.workspace <= workspace_limit else None
        return None

    def _candidate(self, offer: Offer) -> Candidate:
        build = partial(self._build, offer)
        return Candidate(self.name, offer.engine, offer.workspace, build, True, offer.prospect)

    def _build(self, offer: Offer, owner: ExitStack) -> Operation:
        passes = [(self._loader.load(each.kernel), each) for each in offer.passes]

        def bind(places: Places, workspace_slot: int) -> Launch:
            workspace = Place(workspace_slot, Shape(1, 1, 1, offer.workspace), (0, 0, 0, 1))
            places = [*places[:-1], {**places[-1], "workspace": workspace}]
            launches = [each.bind(function, places) for function, each in passes]

            def launch_all(addresses: Sequence[int], stream: int) -> None:
                for launch in launches:
                    launch(addresses, stream)

            return launches[0] if len(launches) == 1 else launch_all

        return Operation(bind)
