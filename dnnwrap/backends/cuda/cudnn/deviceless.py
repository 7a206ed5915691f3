"""cuDNN's candidates for a GPU that is known by its description.

They come from a process that sees no GPU: in one that does, cuDNN makes a context there, which
takes hundreds of MiB, and answers many times slower.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any, NoReturn

from dnnwrap.backends.cuda.cudnn.problems import task_of
from dnnwrap.base.errors import DeviceError
from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Candidate, Unknown
from dnnwrap.lowering.tasks import Problem

_QUESTIONS_A_HELPER = 100  # which take about as long as its start
_MOST_HELPERS = 7

_Question = tuple[Problem, str | None, int]


class Helper:
    """The other process, which runs deviceless_helper.py."""

    def __init__(self, owner: ExitStack, description: str, settings: Settings) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", f"{__name__}_helper", str(theirs.fileno())]
        changed = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=os.environ | changed,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # an interrupt is for this process to report
                )
            except OSError as error:
                raise DeviceError(f"cannot start {sys.executable}: {error.strerror}.") from None
        owner.enter_context(self._connection)
        owner.callback(process.wait)
        owner.callback(process.kill)
        self._start = description, settings
        self._version: str | None = None

    def another(self, owner: ExitStack) -> "Helper":
        return Helper(owner, *self._start)

    def version(self) -> str:
        """Of cuDNN. It waits for the start, and raises DeviceError if cuDNN cannot plan."""
        if self._version is None:
            self._version = self._exchange(self._start)
        return self._version

    def ask(self, problem: Problem, engine: str | None, workspace_limit: int) -> Any:
        """For that engine or else each offer: its name, workspace, and whether that is a bound."""
        self.version()
        return self._exchange((problem, engine, workspace_limit))

    def _exchange(self, question: object) -> Any:
        try:
            self._connection.send(question)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise DeviceError("the process that asks cuDNN has died. Run dnnwrap doctor.") from None
        if isinstance(answer, DeviceError):
            raise answer
        return answer


class DevicelessCudnn:
    """Without a helper, it knows only which problems cuDNN never takes."""

    name = "cudnn"

    def __init__(self, owner: ExitStack, helper: Helper | None) -> None:
        self._owner = owner
        self._helper = helper
        self._ahead: dict[_Question, Future[Any]] = {}

    def precompile(self, sizes: Sequence[tuple[Problem, int]]) -> None:
        """More helpers work from the far end, until the questions in their order meet them."""
        wanted = [(problem, None, limit) for problem, limit in sizes if task_of(problem)]
        spare_cores = len(os.sched_getaffinity(0)) - 1
        count = min(spare_cores, len(wanted) // _QUESTIONS_A_HELPER, _MOST_HELPERS)
        if self._helper is None or count < 1:
            return
        pool, idle = ThreadPoolExecutor(count), SimpleQueue[Helper]()
        for _ in range(count):
            idle.put(self._helper.another(self._owner))
        self._owner.callback(pool.shutdown, cancel_futures=True)

        def ask(question: _Question) -> Any:
            helper = idle.get()
            try:
                return helper.ask(*question)
            finally:
                idle.put(helper)

        self._ahead |= {question: pool.submit(ask, question) for question in reversed(wanted)}

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        return self._ask((problem, None, workspace_limit))

    def lookup(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        return next(iter(self._ask((problem, engine, workspace_limit))), None)

    def _ask(self, question: _Question) -> list[Candidate]:
        if not task_of(question[0]):
            return []
        if self._helper is None:
            raise Unknown
        ahead = self._ahead.pop(question, None)
        answer = ahead.result() if ahead and not ahead.cancel() else self._helper.ask(*question)
        return [
            Candidate(self.name, name, workspace, _unbuildable, workspace_is_a_bound=is_bound)
            for name, workspace, is_bound in answer
        ]


def _unbuildable(owner: ExitStack) -> NoReturn:
    raise DeviceError("a candidate for a GPU that is not here cannot be built.")
