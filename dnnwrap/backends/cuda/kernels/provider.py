"""Our kernels as candidates."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.compiler import Loader
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import (
    audio,
    conv,
    gemm,
    narrow,
    pointwise,
    ragged,
    reduce,
    stem,
    streams,
)
from dnnwrap.backends.cuda.kernels.args import ByRole, Loaded
from dnnwrap.backends.cuda.kernels.family import Family, Offer, Pass
from dnnwrap.ir.types import Shape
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

_Passes = Sequence[tuple[Any, Pass]]  # each after its loaded function

_FOLDERS = (ragged, streams, audio, pointwise, reduce, stem, gemm, narrow, conv)
# Where nothing is timed, the first offer of the best priority wins. Tunable families come last.
FAMILIES: Sequence[Family] = sorted(
    (family for folder in _FOLDERS for family in folder.FAMILIES), key=lambda each: each.is_tunable
)
_FAMILIES_BY_NAME = {family.name: family for family in FAMILIES}


def offers(problem: Problem, gpu: DeviceFacts) -> list[Offer]:
    return [offer for family in FAMILIES for offer in family.offers(problem, gpu)]


def _family_and_label(engine: str) -> tuple[Family | None, str]:
    name, bracket, rest = engine.partition("(")
    return _FAMILIES_BY_NAME.get(name), bracket + rest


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
        family, label = _family_and_label(engine)
        offer = family.offer(problem, self._gpu, label) if family else None
        return self._candidate(offer) if offer and offer.workspace <= workspace_limit else None

    def space(self, problem: Problem, engine: str) -> Space | None:
        family, label = _family_and_label(engine)
        return family.space(label) if family else None

    def _offers(self, problem: Problem, workspace_limit: int) -> list[Offer]:
        return [each for each in offers(problem, self._gpu) if each.workspace <= workspace_limit]

    def _candidate(self, offer: Offer) -> Candidate:
        build = partial(self._build, offer)
        return Candidate(self.name, offer.engine, offer.workspace, build, True, offer.priority)

    def _build(self, offer: Offer, owner: ExitStack) -> Executable:
        passes = [(self._loader.load(each.kernel), each) for each in offer.passes]
        own = {}
        if any(each.has_counter for each in offer.passes):
            own["counter"] = TensorArg(NO_SLOT, Shape(1, 1, 1, 1), (), driver.zeros(owner, 4))

        def of(chosen: _Passes, without_upload: Executable | None = None) -> Executable:
            bind = partial(_bind, chosen, own, offer.workspace)
            return Executable(
                bind,
                duplicate=partial(self._build, offer) if own else None,
                is_one_launch=len(chosen) == 1,
                bind_overlapped=partial(bind, triggers=True),
                without_upload=without_upload,
            )

        rest = [(function, each) for function, each in passes if not each.is_upload]
        return of(passes, of(rest) if len(rest) < len(passes) else None)


def _bind(
    passes: _Passes,
    own: ByRole,
    workspace_bytes: int,
    tensors: TensorArgs,
    workspace_slot: int,
    triggers: bool = False,
) -> Launch:
    workspace = TensorArg(workspace_slot, Shape(1, 1, 1, workspace_bytes), (0, 0, 0, 1))
    tensors = [*tensors[:-1], {**tensors[-1], **own, "workspace": workspace}]
    launches = [
        each.bind(Loaded(function, triggers or number < len(passes)), tensors)
        for number, (function, each) in enumerate(passes, start=1)
    ]

    def launch_all(addresses: Sequence[int], stream: int) -> None:
        for launch in launches:
            launch(addresses, stream)

    return launches[0] if len(launches) == 1 else launch_all
