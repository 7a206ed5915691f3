"""Our kernels as candidates."""

from contextlib import ExitStack
from functools import partial

from dnnwrap.backends.cuda.compiler import Loader
from dnnwrap.backends.cuda.kernels import direct, float_gemm, move, one_channel, zero_gaps
from dnnwrap.backends.cuda.kernels.arguments import launcher
from dnnwrap.backends.cuda.kernels.offer import Offer
from dnnwrap.planning.protocols import Candidate, Operation
from dnnwrap.planning.tasks import Problem

_MODULES = (move, zero_gaps, one_channel, float_gemm, direct)


def offers(problem: Problem) -> list[Offer]:
    return [offer for module in _MODULES for offer in module.offers(problem)]


class KernelProvider:
    name = "kernels"

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        return [
            Candidate(self.name, offer.engine, 0, partial(self._build, offer), True, offer.prospect)
            for offer in offers(problem)
        ]

    def recall(self, problem: Problem, engine: str, workspace_limit: int) -> Candidate | None:
        candidates = self.candidates(problem, workspace_limit)
        return next((candidate for candidate in candidates if candidate.engine == engine), None)

    def _build(self, offer: Offer, owner: ExitStack) -> Operation:
        function = self._loader.load(offer.kernel)
        return Operation(lambda places, workspace_slot: launcher(function, *offer.grid(places)))
