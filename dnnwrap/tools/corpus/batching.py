"""Runs decoded inputs in batches, and saves the results. No input's failure is another's."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dnnwrap.base.arrays import HOST
from dnnwrap.base.errors import DeviceError, Error, InputError
from dnnwrap.execution.calls.ragged import DenseCall
from dnnwrap.io import inputs
from dnnwrap.io.audio.reader import Item
from dnnwrap.io.results import Result, arrays, of_each
from dnnwrap.nn.model import Model
from dnnwrap.tools.corpus import results
from dnnwrap.tools.corpus.decoding import Decoded
from dnnwrap.tools.corpus.jobs import Done, Job

_MOST_VALUES = 1 << 23  # of input: 9 minutes of samples at 16 kHz
_BATCHES_AT_ONCE = 2  # one is copied while the other runs, and meanwhile a third is saved

_Batch = list[tuple[Job, Item]]
_Result = Result | str  # or why there is none
_Finished = list[tuple[Job, Sequence[str], _Result]]  # with the warnings of each input


class Batcher:
    """Items run end to end with no padding, so only a batch's total length matters."""

    def __init__(self, model: Model, out: Path, most_items: int) -> None:
        self._model, self._out = model, out
        self._most_items, self._most_values = most_items, _MOST_VALUES
        features = model.interface.features
        self._chunk_size = (features and features.ops(model.interface.bins).chunk_size) or 1
        self._overlaps = False

    def run(self, decoded: Iterable[tuple[Job, Decoded]]) -> Generator[Done, None, None]:
        executor = self._model.runtime.executor()  # a missing GPU fails the run, and not each file
        running: deque[Future[_Finished]] = deque()
        threads = ThreadPoolExecutor(_BATCHES_AT_ONCE, "dnnwrap-batch")
        try:
            for batch in self._batches(decoded):
                if isinstance(batch, Done):
                    yield batch
                elif self._overlaps:
                    running.append(threads.submit(self._finished, batch))
                else:
                    # Ctrl-C stops only this thread, so it takes the slow batches: the first,
                    # which tunes, and all on the CPU.
                    yield from self._saved(self._finished(batch))
                    self._overlaps = executor.device != HOST
                if len(running) > _BATCHES_AT_ONCE:
                    yield from self._saved(running.popleft().result())
            while running:
                yield from self._saved(running.popleft().result())
        finally:
            threads.shutdown(cancel_futures=True)

    def _batches(self, decoded: Iterable[tuple[Job, Decoded]]) -> Iterator[_Batch | Done]:
        """And each input that could not be read."""
        batch, values = _Batch(), 0
        for job, item in decoded:
            if isinstance(item, str):
                yield Done(job, item)
                continue
            if batch and values + self._values(item) > self._most_values:
                yield batch
                batch, values = [], 0
            batch.append((job, item))
            values += self._values(item)
            if len(batch) == self._most_items:
                yield batch
                batch, values = [], 0
        if batch:
            yield batch

    def _values(self, item: Item) -> int:
        """With the silence that fills its last chunk, since that has results too."""
        chunk_size = self._chunk_size if item.is_audio else 1
        return item.array.size + -item.array.size % chunk_size

    def _finished(self, batch: _Batch) -> _Finished:
        groups: dict[object, _Batch] = {}
        for job, item in batch:
            # Without a time axis, only inputs of one shape can run together.
            has_time = self._model.interface.has_time
            key = item.is_audio if has_time else (item.array.shape, item.array.dtype)
            groups.setdefault(key, []).append((job, item))
        return [
            (job, item.warnings, y)
            for group in groups.values()
            for (job, item), y in zip(group, self._results([x for _, x in group]), strict=True)
        ]

    def _saved(self, finished: _Finished) -> Iterator[Done]:
        """In the caller's thread, which records each result before the next is written."""
        root = os.path.realpath(self._out)
        for job, warnings, y in finished:
            done = Done(job, y) if isinstance(y, str) else results.save(root, job, y)
            yield done._replace(warnings=warnings)

    def _results(self, items: list[Item]) -> list[_Result]:
        if len(items) == 1:
            return [self._alone(items[0])]
        try:
            together = self._together(items)
        except (Error, MemoryError) as error:
            is_for_room = not isinstance(error, InputError)
        else:
            # One that is too short gives nothing in a batch, and alone an error that says why.
            pairs = zip(items, together, strict=True)
            return [y if arrays(y)[0].size else self._alone(x) for x, y in pairs]
        half = len(items) // 2
        found = self._results(items[:half]) + self._results(items[half:])
        if is_for_room and not any(isinstance(each, str) for each in found):
            self._most_values = min(self._most_values, sum(map(self._values, items)) // 2)
        return found

    def _together(self, items: list[Item]) -> list[Result]:
        model, interface = self._model, self._model.interface
        if not interface.has_time:
            return of_each(interface, model(np.stack([item.array for item in items])))
        return inputs.taking(model, items[0])([item.array for item in items])

    def _alone(self, item: Item) -> _Result:
        try:
            return inputs.run_alone(self._model, item)
        except MemoryError:
            return "it does not fit in memory. Cut it into shorter files."
        except Error as error:
            cause, is_device = str(error), isinstance(error, DeviceError)
        if is_device:
            self._check_device(item)
        return cause

    def _check_device(self, item: Item) -> None:
        """Raises where even the shortest input fails, so that a lost GPU ends the run."""
        model = inputs.taking(self._model, item)
        if isinstance(work := model.dense_call(), DenseCall):
            dims = [1, *item.array.shape]
            dims[model.interface.source.axes.index("H")] = work.packed.shortest
            model(np.zeros(dims, np.float32))
