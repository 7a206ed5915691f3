"""Plain PyTorch modules by `accelerate`, the backend and `convert`, against PyTorch's own ways."""

import copy
import logging
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import dnnwrap as dw
import dnnwrap.torch
from benchmarks.contenders import Call
from benchmarks.lengths import Figure, WrongResultError, random
from benchmarks.measuring import medians
from benchmarks.peers.tensors import Tensor
from benchmarks.plain_modules import TOLERANCE, TWINS, WHOLES, made, relative_error
from benchmarks.workloads import Network
from dnnwrap.cli import output

SHIPPED, EAGER, COMPILE, BACKEND = "shipped", "eager", "compile", "backend"
_PEERS = (EAGER, COMPILE)
_DRY_BATCH, _DRY_SHRINKING = 2, 100


@dataclass(frozen=True)
class Options:
    device: str = "cuda"  # the CPU is for a dry run, on short inputs
    peers: Collection[str] = _PEERS
    only_compile: bool = False  # which fills Inductor's cache on disk for a later run

    def size(self, batch: int, length: int) -> tuple[int, int]:
        return (batch, length) if self.device == "cuda" else (_DRY_BATCH, length // _DRY_SHRINKING)


class FailedError(Exception):
    """Raised after the figures of the contenders that did not fail."""


class _UnableError(Exception):
    """A way that this module need not have."""


def network(workload: Network, options: Options) -> Iterator[Figure]:
    twin, (batch, length, *channels) = TWINS[workload.model], workload.shape
    with _contest(twin.build, options) as contest:
        module, runtime = contest.module, contest.runtime
        x = random(*options.size(batch, length), *channels, device=options.device)
        given = twin.argument(x).contiguous()
        if options.only_compile:
            yield from contest.only_compile(given)
            return

        def converted() -> Any:
            try:
                own = copy.deepcopy(module)
                return dnnwrap.torch.convert(own, given[:2], twin.time_axis, runtime)
            except dw.Error as error:
                raise error if twin.must_convert else _UnableError(error) from None

        def error(found: Any) -> float:
            return relative_error(twin.result(_last(found)), expected)

        load = partial(dw.load, workload.model, module.state_dict(), "float16", runtime)
        expected = contest.lead(SHIPPED, load, x)
        ways: dict[str, Callable[[], Any]] = {
            EAGER: lambda: module,
            "accelerate": contest.accelerated,
            "frozen": partial(contest.accelerated, frozen=True),
            "convert": converted,
        }
        yield from contest.run(ways, error, given)


def whole(name: str, options: Options) -> Iterator[Figure]:
    model = WHOLES[name]
    with _contest(model.build, options) as contest:
        module = contest.module
        arguments = model.arguments(*options.size(*model.size), options.device)
        # The copies are made after this call, so none compiles again for what a first call sets.
        expected = contest.lead(EAGER, lambda: module, *arguments)
        if options.only_compile:
            yield from contest.only_compile(*arguments)
            return
        ways = {"accelerate": contest.accelerated}
        yield from contest.run(ways, lambda found: model.error(module, found, expected), *arguments)


def _last(result: Any) -> Tensor:
    """WeSpeaker's embedding comes after a placeholder."""
    if isinstance(result, Mapping):
        result = tuple(result.values())
    return result[-1] if isinstance(result, tuple | list) else result


@contextmanager
def _contest(build: Callable[[], Any], options: Options) -> Iterator["_Contest"]:
    from torch._inductor import config

    is_timed = not options.only_compile
    with ExitStack() as owner:
        runtime = dw.Runtime(options.device, tune="measure" if is_timed else "heuristic")
        owner.enter_context(runtime)
        owner.enter_context(config.patch(freezing=False))  # the default, which other peers change
        owner.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=is_timed))
        owner.callback(torch.cuda.empty_cache)
        owner.callback(torch.compiler.reset)
        torch.compiler.reset()
        yield _Contest(made(build, options.device), runtime, options)


def _graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def _limits_reached() -> Iterator[list[logging.LogRecord]]:
    """Past its recompile limit Dynamo runs a function eagerly, and only logs that."""
    records, log = [], logging.getLogger("torch._dynamo.convert_frame")

    def keep(record: logging.LogRecord) -> bool:
        if "recompile_limit" in record.getMessage():
            records.append(record)
        return True

    log.addFilter(keep)
    try:
        yield records
    finally:
        log.removeFilter(keep)


@dataclass
class _Contest:
    """Our ways share one runtime, so only the first to meet a layer pays for its tuning."""

    module: Any
    runtime: dw.Runtime
    options: Options
    waiting: dict[str, Call] = field(default_factory=dict)  # to be timed
    microseconds: dict[str, float] = field(default_factory=dict)
    facts: dict[str, dict[str, float]] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)

    def accelerated(self, frozen: bool = False) -> Any:
        return dnnwrap.torch.accelerate(copy.deepcopy(self.module), self.runtime, frozen=frozen)

    def lead(self, name: str, make: Callable[[], Any], *arguments: Tensor) -> Any:
        """Enter the contender whose result the others must give."""
        call = partial(make(), *arguments)
        result = self._first_call(name, call)
        if name not in _PEERS or name in self.options.peers:
            self.waiting[name] = call
        return result

    def run(
        self,
        ways: Mapping[str, Callable[[], Any]],
        error: Callable[[Any], float],
        *arguments: Tensor,
    ) -> Iterator[Figure]:
        for name, make in {**ways, **self._compilers()}.items():
            if name in _PEERS and name not in self.options.peers:
                continue
            if name == COMPILE and self.facts.get(BACKEND, {}).get("graphs") != 1:
                # After a graph break the two would share each inner function's recompile limit.
                self._time()
                torch.compiler.reset()
            with self._trying(name):
                self._enter(name, make, error, arguments)
        self._time()
        yield from self._figures()

    def only_compile(self, *arguments: Tensor) -> Iterator[Figure]:
        for name, make in reversed(self._compilers().items()):
            if name == BACKEND or name in self.options.peers:
                with self._trying(name):
                    torch.compiler.reset()
                    self._first_call(name, partial(make(), *arguments))
        yield from self._figures()

    def _compilers(self) -> dict[str, Callable[[], Any]]:
        def compiled(**settings: Any) -> Any:
            return torch.compile(copy.deepcopy(self.module), **settings)

        ours = partial(compiled, backend="dnnwrap", options={"runtime": self.runtime})
        return {BACKEND: ours, COMPILE: compiled}

    def _synchronize(self) -> None:
        if self.options.device == "cuda":
            torch.cuda.synchronize()

    def _first_call(self, name: str, call: Call) -> Any:
        self._synchronize()
        start = time.perf_counter()
        result = call()
        self._synchronize()
        seconds = time.perf_counter() - start
        self.facts[name] = {"first call, s": seconds}
        output.note(f"  {name}: first call in {seconds:.1f} s")
        return result

    def _enter(
        self,
        name: str,
        make: Callable[[], Any],
        error: Callable[[Any], float],
        arguments: tuple[Tensor, ...],
    ) -> None:
        graphs, start = _graphs(), time.perf_counter()
        contender = make()
        making, call = time.perf_counter() - start, partial(contender, *arguments)
        with _limits_reached() as limits:
            self._first_call(name, call)
            found = call()  # the warm call is the one that is timed, so it is the one checked
        facts = self.facts[name]
        facts["first call, s"] += making  # where `convert` does its work
        if name in (BACKEND, COMPILE):
            facts["graphs"] = _graphs() - graphs
            facts["functions left eager by the recompile limit"] = len(limits)
            if not facts["graphs"]:
                raise WrongResultError("Dynamo compiled nothing")
        elif name in ("accelerate", "frozen"):
            facts["share taken"] = dnnwrap.torch.report(contender).share or 0
        difference = error(found)
        facts["difference in thousandths"] = 1000 * difference
        if not difference < TOLERANCE:
            raise WrongResultError(f"a difference of {difference:.1e} is over the tolerance")
        self.waiting[name] = call

    @contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except _UnableError as reason:
            output.note(f"  {name} cannot take it: {reason}")
        except Exception:
            self.failed.append(name)
            output.note(f"  {name} FAILED\n{traceback.format_exc()}")

    def _time(self) -> None:
        def guarded(name: str, call: Call) -> None:
            if name not in self.failed:
                with self._trying(name):
                    call()

        calls: dict[str, Call] = {k: partial(guarded, k, call) for k, call in self.waiting.items()}
        times = medians(calls, self._synchronize)
        self.microseconds |= {k: each for k, each in times.items() if k not in self.failed}
        self.waiting.clear()

    def _figures(self) -> Iterator[Figure]:
        times = self.microseconds
        for name, facts in self.facts.items():
            timed = {"us": times[name]} if name in times else {}
            if timed and name not in (SHIPPED, *_PEERS):
                if SHIPPED in times:
                    timed["time over shipped"] = times[name] / times[SHIPPED]
                timed |= {
                    f"speed-up over {k}": times[k] / times[name] for k in _PEERS if k in times
                }
            for measure, value in (timed | facts).items():
                label = f"{name}, {measure}"
                yield Figure(label, None, value) if name in _PEERS else Figure(label, value)
        if self.failed:
            raise FailedError(", ".join(self.failed))
