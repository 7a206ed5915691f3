"""A device as an audit sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dnnwrap.lowering.protocols import Catalog
from dnnwrap.lowering.tasks import Problem
from dnnwrap.tuning.records import TuningRecord

Limited = tuple[Problem, int]  # with its workspace limit


class Target(NamedTuple):
    identity: tuple[str, ...]  # as its backend's would be
    versions: tuple[str, ...]  # of the libraries that the figures depend on, where known
    catalogs: Sequence[Catalog]
    trial_limit: int
    offers_vary: bool  # a size may inherit a winner that it is not itself offered
    records: Mapping[str, TuningRecord]  # by digest
    # The catalogs are about to be asked for these, in order, which may be quicker together.
    precompile: Callable[[Sequence[Limited]], None] = lambda sizes: None
