"""A corpus over a Dask cluster. Workers read and write the files; only names and stamps travel."""

import pickle
import queue
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import distributed

from dnnwrap.base.errors import Error, InputError
from dnnwrap.nn.model import Model
from dnnwrap.tools.corpus.batching import Batcher
from dnnwrap.tools.corpus.decoding import Decoders
from dnnwrap.tools.corpus.jobs import Done, Job, passes

_PLUGIN_PREFIX = "dnnwrap-"  # before the id of the run's client
_TASKS_A_THREAD = 2
_SECONDS_TO_NOTICE_WORKERS = 10


class _Worker(distributed.WorkerPlugin):  # type: ignore[misc]
    """The scheduler gives a plugin once to each worker, also to one that joins or restarts."""

    def __init__(self, model: Model, out: Path, batch: int, decoders: int) -> None:
        self._model = pickle.dumps(model)  # as bytes, so that only workers rebuild it
        self._out, self._batch, self._processes = out, batch, decoders

    def setup(self, worker: Any) -> None:
        model = pickle.loads(self._model)
        self._decoders = Decoders(model.interface, self._processes)
        self._batcher = Batcher(model, self._out, self._batch)

    def teardown(self, worker: Any) -> None:
        self._decoders.close()

    def run(self, jobs: list[Job]) -> list[Done]:
        try:
            if not self._out.is_dir():
                raise InputError(
                    f"it does not see {self._out}. Every worker needs the inputs and the output "
                    "folder at the same paths."
                )
            return list(self._batcher.run(self._decoders.decoded(jobs)))
        except Error as error:
            worker = distributed.get_worker().address
            raise type(error)(f"the worker at {worker}: {error}") from None


def _task(plugin: str, jobs: bytes) -> list[Done]:
    return distributed.get_worker().plugins[plugin].run(pickle.loads(jobs))


def _abandoned(dask_scheduler: Any) -> list[str]:
    """The plugins of killed runs, which still hold their models."""
    ours = (name for name in dask_scheduler.worker_plugins if name.startswith(_PLUGIN_PREFIX))
    return [n for n in ours if n.removeprefix(_PLUGIN_PREFIX) not in dask_scheduler.clients]


def _taken(future: Any) -> list[Done]:
    """Dask runs a task again if its worker dies while the result is still wanted."""
    try:
        return future.result()
    finally:
        future.release()


def _chunks(jobs: Iterable[Job], batch: int) -> Iterator[list[Job]]:
    """A pass over a recording is never split, or each part would decode all that is before it."""
    chunk: list[Job] = []
    for each in passes(jobs):
        chunk += each
        if len(chunk) >= batch:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


class Cluster:
    def __init__(self, address: str) -> None:
        self._address = address
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # In two steps, since a client that failed and is not closed stalls the exit for a minute.
        self._client = distributed.Client.__new__(distributed.Client)
        try:
            self._client.__init__(address, set_as_default=False, name="dnnwrap")
        except (OSError, ValueError, RuntimeError) as error:
            with suppress(Exception):
                self._client.close()
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {str(error).rstrip('.')}. Check that "
                "one runs there, and that the address is like tcp://host:8786."
            ) from None
        self._name = f"{_PLUGIN_PREFIX}{self._client.id}"

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(Exception):  # the plugin, or the scheduler, may be gone
                self._client.unregister_worker_plugin(self._name)
        self._client.close()

    def run(
        self, model: Model, out: Path, batch: int, decoders: int, jobs: Iterable[Job]
    ) -> Iterator[Done]:
        try:
            self._free_abandoned()
            self._client.register_plugin(_Worker(model, out, batch, decoders), name=self._name)
            yield from self._spread(_chunks(jobs, batch))
        except Error:
            raise
        except Exception as error:  # a worker's can be of any type
            raise Error(
                f"the Dask cluster at {self._address} failed: {error!r}. Check that it is up and "
                "has this release of dnnwrap on the scheduler and each worker, then run again."
            ) from error

    def _free_abandoned(self) -> None:
        for name in self._client.run_on_scheduler(_abandoned):
            with suppress(Exception):  # another run may have been first
                self._client.unregister_worker_plugin(name)

    def _spread(self, chunks: Iterator[list[Job]]) -> Iterator[Done]:
        running: dict[Any, list[Job]] = {}
        suspects: list[Job] = []
        while True:
            room = 0 if suspects else _TASKS_A_THREAD * max(self._threads(), 1)
            while len(running) < room and (chunk := next(chunks, None)):
                running[self._submit(chunk)] = chunk
            if running:
                future = self._next_finished()
                chunk = running.pop(future)
                try:
                    yield from _taken(future)
                except distributed.KilledWorker:
                    suspects += chunk
            elif suspects:
                yield from map(self._alone, suspects)
                suspects = []
            else:
                return

    def _alone(self, job: Job) -> Done:
        """Dask blames a death on every task that the worker held, so nothing else may run."""
        future = self._submit([job])
        self._next_finished()
        try:
            return _taken(future)[0]
        except distributed.KilledWorker as error:
            return Done(
                job,
                f"{error.allowed_failures + 1} workers died while they ran it. It is damaged, or "
                "too long for a worker's memory.",
            )

    def _submit(self, jobs: list[Job]) -> Any:
        # As bytes, or Dask would search each job for keys and tasks.
        future = self._client.submit(_task, self._name, pickle.dumps(jobs), pure=False)
        future.add_done_callback(self._finished.put)
        return future

    def _next_finished(self) -> Any:
        while True:
            with suppress(queue.Empty):
                return self._finished.get(timeout=_SECONDS_TO_NOTICE_WORKERS)
            if not self._threads():
                message = f"the Dask cluster at {self._address} has no workers. Waiting for one."
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _threads(self) -> int:
        return sum(self._client.nthreads().values())
