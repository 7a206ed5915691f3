"""A plan that is described and not built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dnnwrap.graph.graph import Stored
from dnnwrap.planning.forecast.quotes import Quote
from dnnwrap.planning.plan import Layout
from dnnwrap.planning.program import Program, Signature
from dnnwrap.planning.routes import Route, Run, routes
from dnnwrap.planning.schedule import schedule
from dnnwrap.planning.sizing import Needs, class_of
from dnnwrap.settings import Settings


class Draft:
    """A plan before its candidates are chosen."""

    def __init__(self, program: Program, signature: Signature, settings: Settings) -> None:
        self.program = program
        self.signature = signature
        self.needs = Needs(schedule(program, signature))
        self.entries = self.needs.entries
        self.size_class = class_of(program, signature)
        self.workspace_limit = self.needs.workspace_limit(settings)

    @cached_property
    def weights(self) -> set[Stored]:
        buffers = (buffer for entry in self.entries for buffer in entry.buffers.values())
        return {buffer.stored for buffer in buffers if buffer.stored}

    @cached_property
    def ways(self) -> Mapping[tuple[int, str], Route]:
        return {(route.start, route.kind): route for route in routes(self.entries)}

    @cached_property
    def runs(self) -> Mapping[tuple[int, str], tuple[Run, ...]]:
        return {name: route.runs() for name, route in self.ways.items()}


class Part(NamedTuple):
    run: Run
    entries: range  # of the draft, that its route covers
    quote: Quote
    is_exact: bool = False


def layout_of(parts: Sequence[Part]) -> Layout:
    return Layout([part.run for part in parts], [part.quote.workspace for part in parts])


@dataclass(frozen=True, eq=False)
class Forecast:
    draft: Draft
    parts: Sequence[Part]  # those that were chosen, or else those that would take the most
    arena_bytes: int
    workspace_bytes: int
    tuning_bytes: Sequence[int]  # for each of the draft's entries
    is_exact: bool
