"""A device as a forecast sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dnnwrap.planning.lessons import Lesson
from dnnwrap.planning.protocols import Catalog
from dnnwrap.planning.tasks import Problem

Limited = tuple[Problem, int]  # with its workspace limit


class Target(NamedTuple):
    identity: tuple[str, ...]  # as its backend's would be
    versions: tuple[str, ...]  # of the libraries that the figures depend on, where known
    catalogs: Sequence[Catalog]
    trial_limit: int
    offers_vary: bool  # a size may inherit a winner that it is not itself offered
    lessons: Mapping[str, Lesson]  # by digest
    # The catalogs are about to be asked for these, in order, which may be quicker together.
    anticipate: Callable[[Sequence[Limited]], None] = lambda sizes: None
