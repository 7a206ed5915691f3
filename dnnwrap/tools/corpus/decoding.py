"""Reads inputs ahead of the model. Decoding holds the interpreter's lock, so that takes processes.

They are plain children on pipes: multiprocessing would import the caller's script again, leave
orphans after a kill, and lose every pending file when one crashes a decoder.
"""

import fcntl
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby, zip_longest
from pathlib import Path

from dnnwrap.base.errors import Error
from dnnwrap.io.audio.blocks import DEFAULT_RATE
from dnnwrap.io.audio.reader import Item, Reader, Source
from dnnwrap.nn.interface import Interface
from dnnwrap.tools.corpus.jobs import Job, passes

Decoded = Item | str  # or why it could not be read

_Request = list[tuple[Job, bool]]  # each with whether it ends a pass

_FILES_AHEAD, _BYTES_AHEAD = 256, 64 << 20
_FILES_A_REQUEST, _BYTES_A_REQUEST = 8, 4 << 20  # handing one over costs as much as reading a file
_PIPE_BYTES = 1 << 20


class Decoders:
    def __init__(self, interface: Interface, processes: int) -> None:
        """With no processes, one thread reads."""
        self._interface, self._here = interface, _Decoder()
        self._rate = sample_rate(interface)
        self._decoders: list[_Child | _Decoder] = [_Child() for _ in range(processes)] or [
            self._here
        ]
        self._threads = [ThreadPoolExecutor(1, "dnnwrap-decode") for _ in self._decoders]

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(wait=False, cancel_futures=True)
        for thread, decoder in zip(self._threads, self._decoders, strict=True):
            thread.shutdown()
            decoder.stop()

    def decoded(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Decoded]]:
        """In order, except that the decoders' passes over recordings are interleaved."""
        pending: deque[tuple[list[Job], Future[list[Decoded]]]] = deque()
        files = ahead = 0
        for index, request in _dealt(jobs, len(self._decoders), self._rate):
            own = [job for job, _ in request]
            pending.append((own, self._threads[index].submit(self._decode, index, request)))
            files, ahead = files + len(own), ahead + sum(_weight(job, self._rate) for job in own)
            while len(pending) > len(self._decoders) and (
                files > _FILES_AHEAD or ahead > _BYTES_AHEAD
            ):
                own, future = pending.popleft()
                files, ahead = files - len(own), ahead - sum(_weight(j, self._rate) for j in own)
                yield from zip(own, future.result(), strict=True)
        while pending:
            yield from zip(pending[0][0], pending.popleft()[1].result(), strict=True)

    def _decode(self, index: int, request: _Request) -> list[Decoded]:
        found = list[Decoded]()
        for is_pipe, some in groupby(request, lambda each: each[0].size is None):
            decoder = self._here if is_pipe else self._decoders[index]
            found += decoder.decode(self._interface, list(some))
        return found


def sample_rate(interface: Interface) -> int:
    return interface.sample_rate or DEFAULT_RATE


def _dealt(jobs: Iterable[Job], decoders: int, rate: int) -> Iterator[tuple[int, _Request]]:
    """A few jobs for each decoder in turn. A pass has one decoder."""
    shared = passes(jobs)

    def requests() -> Iterator[_Request]:
        request, weight = _Request(), 0
        for run in shared:
            for job in run:
                request.append((job, job is run[-1]))
                weight += _weight(job, rate)
                if len(request) == _FILES_A_REQUEST or weight >= _BYTES_A_REQUEST:
                    yield request
                    request, weight = [], 0
        if request:
            yield request

    for turn in zip_longest(*(requests() for _ in range(decoders))):
        yield from ((index, request) for index, request in enumerate(turn) if request)


def _weight(job: Job, rate: int) -> int:
    """About the bytes that it decodes to."""
    start, stop = job.segment.frames(rate)
    return (job.size or 0) if stop == sys.maxsize else 4 * (stop - start)


class _Decoder:
    def __init__(self) -> None:
        self._readers: dict[Source, Reader] = {}  # one for each pass under way

    def decode(self, interface: Interface, request: _Request) -> Iterator[Decoded]:
        return (self._read(interface, job, is_last) for job, is_last in request)

    def _read(self, interface: Interface, job: Job, is_last: bool) -> Decoded:
        reader = self._readers.pop(job.source, None) or Reader(job.source)
        try:
            return reader.read(interface, job.segment, job.channel, is_last)
        except Error as error:
            return str(error)
        except MemoryError:
            is_last = True  # its decoder may be in any state
            return "it does not fit in memory. Cut it into shorter files."
        except Exception as error:  # on damaged input, decoders raise almost anything
            is_last = True
            return f"cannot decode it: {error!r}."
        finally:
            if is_last:
                reader.close()
            else:
                self._readers[job.source] = reader

    def stop(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()


class _Child:
    """A decoder in a process that is started when it is needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def decode(self, interface: Interface, request: _Request) -> list[Decoded]:
        found, last_death = list[Decoded](), None
        while rest := request[len(found) :]:
            process = self._process or self._start()
            assert process.stdin and process.stdout
            try:
                pickle.dump((interface, rest), process.stdin)
                process.stdin.flush()
                for _ in rest:
                    found.append(pickle.load(process.stdout))
            except (OSError, EOFError, pickle.UnpicklingError):
                self.stop()
                if last_death != len(found):  # it may have had another cause
                    last_death = len(found)
                    continue
                found.append(
                    f"it ended its decoder twice, with status {process.returncode}. It is damaged, "
                    "or too long for the memory."
                )
        return found

    def _start(self) -> "subprocess.Popen[bytes]":
        paths = [str(Path(__file__).parents[3]), *map(str, sys.path)]
        code = f"import sys; sys.path[:] = {paths!a}; import {__name__} as m; m.serve()"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the parent
            )
        except OSError as error:
            raise Error(f"cannot start a decoder: {error.strerror}. Use fewer decoders.") from None
        assert self._process.stdout
        with suppress(OSError):  # a user's pipes have a quota
            fcntl.fcntl(self._process.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return self._process

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def serve() -> None:
    """A child's life, which ends with its parent's."""
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # what a library prints must not reach the pipe
        decoder = _Decoder()
        while True:
            for decoded in decoder.decode(*pickle.load(sys.stdin.buffer)):
                pickle.dump(decoded, answers, protocol=5)
                answers.flush()  # so that a crash is blamed on the next
