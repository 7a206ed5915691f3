"""Our kernels as candidates."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.compiler import Loader
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels.conv import depthwise, direct, one_channel, separable
from dnnwrap.backends.cuda.kernels.gemm import float_gemm, hopper_gemm, tensor_gemm
from dnnwrap.backends.cuda.kernels.offer import Offer
from dnnwrap.backends.cuda.kernels.pointwise import elementwise, move, per_vector
from dnnwrap.backends.cuda.kernels.ragged import fill_halo, pack, unpack
from dnnwrap.backends.cuda.kernels.reduce import group_norm, layer_norm, statistics
from dnnwrap.backends.cuda.kernels.stem import stem_depthwise, stem_gemm, stem_norm, stem_separable
from dnnwrap.ir.ops import Shape
from dnnwrap.lowering.protocols import (
    NO_SLOT,
    Candidate,
    Executable,
    Launch,
    Priority,
    Space,
    TensorArg,
    TensorArgs,
)
from dnnwrap.lowering.tasks import Problem

_MODULES = (
    *(move, pack, unpack, fill_halo, one_channel, float_gemm, direct),
    *(per_vector, layer_norm, group_norm, statistics, elementwise),
)
FAMILIES = tuple(
    module.FAMILY
    for module in (
        *(stem_gemm, stem_separable, stem_depthwise, stem_norm),
        *(separable, depthwise, hopper_gemm, tensor_gemm),
    )
)
_FAMILIES_BY_NAME = {family.name: family for family in FAMILIES}


def offers(problem: Problem) -> list[Offer]:
    return [offer for module in _MODULES for offer in module.offers(problem)]


def source_digest() -> str:
    """A kernel's .py file decides its grid and its arguments, so that counts too."""
    files = Path(__file__).parent.rglob("*")
    sources = sorted(path for path in files if path.suffix in (".cu", ".cuh", ".py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class KernelProvider:
    name = "kernels"

    def __init__(self, loader: Loader, gpu: DeviceFacts) -> None:
        self._loader = loader
        self._gpu = gpu

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        return list(map(self._candidate, self._offers(problem, workspace_limit)))

    def precompile(self, problems: Iterable[Problem], workspace_limit: int) -> None:
        self._loader.compile_together(
            each.kernel
            for problem in problems
            for offer in self._offers(problem, workspace_limit)
            if offer.priority is not Priority.LAST_RESORT
            for each in offer.passes
        )

    def lookup(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        offer = self._named(problem, engine)
        return self._candidate(offer) if offer and offer.workspace <= workspace_limit else None

    def space(self, problem: Problem, engine: str) -> Space | None:
        return next(filter(None, (family.space(engine) for family in FAMILIES)), None)

    def _offers(self, problem: Problem, workspace_limit: int) -> list[Offer]:
        found = offers(problem)
        found += [each for family in FAMILIES for each in family.offers(problem, self._gpu)]
        return [each for each in found if each.workspace <= workspace_limit]

    def _named(self, problem: Problem, engine: str) -> Offer | None:
        if family := _FAMILIES_BY_NAME.get(engine.partition("(")[0]):
            return family.named(problem, self._gpu, engine)
        fixed = (offer for module in _MODULES for offer in module.offers(problem))
        return next((offer for offer in fixed if offer.engine == engine), None)

    def _candidate(self, offer: Offer) -> Candidate:
        build = partial(self._build, offer)
        return Candidate(self.name, offer.engine, offer.workspace, build, True, offer.priority)

    def _build(self, offer: Offer, owner: ExitStack) -> Executable:
        passes = [(self._loader.load(each.kernel), each) for each in offer.passes]
        own = {}
        if any(each.has_counter for each in offer.passes):
            own["counter"] = TensorArg(NO_SLOT, Shape(1, 1, 1, 1), (), driver.zeros(owner, 4))

        def bind(tensors: TensorArgs, workspace_slot: int) -> Launch:
            workspace = TensorArg(workspace_slot, Shape(1, 1, 1, offer.workspace), (0, 0, 0, 1))
            tensors = [*tensors[:-1], {**tensors[-1], **own, "workspace": workspace}]
            launches = [each.bind(function, tensors) for function, each in passes]

            def launch_all(addresses: Sequence[int], stream: int) -> None:
                for launch in launches:
                    launch(addresses, stream)

            return launches[0] if len(launches) == 1 else launch_all

        return Executable(bind, duplicate=partial(self._build, offer) if own else None)
