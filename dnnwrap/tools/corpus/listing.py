"""Everything that a run is to do, in a temporary database, since it may not fit in memory."""

import json
import os
import pickle
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from dnnwrap.base.errors import InputError, LimitError
from dnnwrap.io import manifests
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.reader import Source, archived_size
from dnnwrap.io.manifests.utterances import Utterance
from dnnwrap.tools.corpus import record, results
from dnnwrap.tools.corpus.jobs import Job

# Names and paths are bytes, since a file's name need not be valid text.
_TABLES = """
CREATE TABLE jobs (name BLOB UNIQUE, folder BLOB, place BLOB, offset REAL, job BLOB);
CREATE TABLE faults (fault TEXT);
CREATE TABLE inputs (path BLOB PRIMARY KEY);
CREATE TABLE recorded (name BLOB PRIMARY KEY, line TEXT);
"""


class Listing:
    def __init__(
        self, out: Path, suffix: str, channel: Channel | None, models_channel: Channel
    ) -> None:
        import sqlite3

        self.count = 0  # of jobs and faults
        self.is_resumable = False
        self.passed_over = Counter[str]()  # files in folders, by suffix
        self._suffix = suffix  # of the results
        self._channel = channel  # for utterances that name none
        self._usual_channel = models_channel if channel is None else channel
        self._out, self._real_out = out, os.path.realpath(out)
        self._database = sqlite3.connect("")  # it spills to a file that has no name
        self._database.executescript(_TABLES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._database.close()
        if isinstance(error, self._database.OperationalError):
            raise LimitError(
                f"cannot keep the list of inputs in a temporary file: {error}. Set TMPDIR to a "
                "folder with more room."
            ) from None

    def add(self, path: Path, may_be_pipe: bool) -> None:
        """A folder, a manifest or one utterance's file."""
        self._protect(path)
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise)
            if os.path.realpath(path) == self._real_out:
                raise InputError(
                    f"{path} is both an input and the output, so results would pass for inputs. "
                    f"Choose another output folder, such as {path / 'results'}."
                )
            self._add_all(path, manifests.in_folder(path, self._holds_results, self.passed_over))
        elif manifests.is_manifest(path):
            self._add_all(path, manifests.in_manifest(path, self._usual_channel))
        else:
            self._add(Utterance(str(path), path.stem, Source(str(path))), may_be_pipe)

    def pass_over(self, job: Job) -> None:
        self.passed_over[Path(job.label).suffix.lower()] += 1
        self.count -= 1

    def check_no_input_is_overwritten(self) -> None:
        for (name,) in self._database.execute("SELECT name FROM jobs"):
            target = self._out / os.fsdecode(name)
            found = (os.fsencode(os.path.realpath(target)),)
            if self._database.execute("SELECT 1 FROM inputs WHERE path = ?", found).fetchone():
                raise InputError(
                    f"{target} is an input, and would be overwritten. Choose another output folder."
                )

    def jobs(self) -> Iterator[Job]:
        """A folder has no order of its own, and a recording's segments come by their starts."""
        order = "place, offset, name" if self.is_resumable else "rowid"
        rows = self._database.execute(f"SELECT job FROM jobs ORDER BY {order}")
        return (pickle.loads(job) for (job,) in rows)

    def faults(self) -> Iterator[tuple[str, str]]:
        """The label of each utterance that cannot be run, and the cause."""
        return (
            tuple(json.loads(text)) for (text,) in self._database.execute("SELECT * FROM faults")
        )

    def folders(self) -> Iterator[str]:
        rows = self._database.execute("SELECT DISTINCT folder FROM jobs")
        return (os.fsdecode(folder) for (folder,) in rows)

    def remember(self, lines: Iterable[record.Line]) -> None:
        rows = ((line.result.encode(errors="surrogatepass"), json.dumps(line)) for line in lines)
        self._database.executemany("INSERT OR REPLACE INTO recorded VALUES (?, ?)", rows)

    def recorded(self, name: str) -> record.Line | None:
        key = (name.encode(errors="surrogatepass"),)
        row = self._database.execute("SELECT line FROM recorded WHERE name = ?", key).fetchone()
        return row and record.Line(*json.loads(row[0]))

    def all_recorded(self) -> Iterator[record.Line]:
        rows = self._database.execute("SELECT line FROM recorded")
        return (record.Line(*json.loads(text)) for (text,) in rows)

    def _holds_results(self, folder: str) -> bool:
        return folder == self._real_out or os.path.lexists(Path(folder, record.NAME))

    def _add_all(self, path: Path, utterances: Iterable[Utterance]) -> None:
        self.is_resumable, is_empty = True, True
        for utterance in utterances:
            self._add(utterance, may_be_pipe=False)
            is_empty = False
        if is_empty:
            others = f", only {by_suffix(self.passed_over)}" if self.passed_over else ""
            raise InputError(f"{path} holds no audio and no .npy file{others}. Check the path.")

    def _add(self, utterance: Utterance, may_be_pipe: bool) -> None:
        label, fault = utterance.label, utterance.fault
        if fault is None:
            path = self._protect(utterance.source.path)
            if utterance.channel is None:
                utterance = utterance._replace(channel=self._channel)
            try:
                job = _job(utterance, self._suffix, path, may_be_pipe)
            except InputError as error:
                fault = str(error)
            else:
                return self._add_job(job._replace(rank=utterance.rank))
        self._database.execute("INSERT INTO faults VALUES (?)", (json.dumps([label, fault]),))
        self.count += 1
        return None

    def _add_job(self, job: Job) -> None:
        name, execute = os.fsencode(job.name), self._database.execute
        if row := execute("SELECT job FROM jobs WHERE name = ?", (name,)).fetchone():
            other = pickle.loads(row[0])
            if self._identity(other) == self._identity(job):  # it is only listed twice
                return
            if job.rank == other.rank:
                raise InputError(
                    f"{other.label} and {job.label} would both be saved as "
                    f"{self._out / job.name}. Rename one."
                )
            job, worse = sorted((job, other), key=lambda each: each.rank)
            self.pass_over(worse)
        offset = job.segment.offset
        place = name if offset is None else json.dumps(job.source).encode()
        values = (name, name.rpartition(b"/")[0], place, offset, pickle.dumps(job))
        execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", values)
        self.count += 1

    def _identity(self, job: Job) -> tuple[str, Channel]:
        return job.digest, self._usual_channel if job.channel is None else job.channel

    def _protect(self, path: str | Path) -> str:
        real = os.path.realpath(path)
        self._database.execute("INSERT OR IGNORE INTO inputs VALUES (?)", (os.fsencode(real),))
        return real


def by_suffix(counts: Mapping[str, int]) -> str:
    ordered = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    return ", ".join(f"{count} {suffix or 'with no suffix'}" for suffix, count in ordered)


def _job(utterance: Utterance, suffix: str, real_path: str, may_be_pipe: bool) -> Job:
    label, _, source, segment, channel, *_ = utterance
    name, size, state = results.name_for(utterance.id, suffix), 0, []
    with suppress(OSError):  # reading it will say why
        status = Path(source.path).stat()
        if not stat.S_ISREG(status.st_mode):
            if not may_be_pipe:
                raise InputError("it is not a regular file. Give the path of one.")
            return Job(label, name, source, segment, channel, None, os.urandom(16).hex())
        # Tools that copy files keep the first time, but none can keep the second.
        size, state = status.st_size, [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if source.start is not None:  # or each would fill the read-ahead by itself
            with Path(real_path).open("rb") as file:
                size = archived_size(file, source.start)
    part = [segment.offset, segment.duration, source.start]
    if any(further := (segment.end, segment.is_rounded, source.rate)):  # else as records have it
        part += further
    digest = record.digest(real_path, part, state)
    return Job(label, name, source._replace(path=real_path), segment, channel, size, digest)
