"""run_corpus"""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dnnwrap import pickling
from dnnwrap.base import checks, settings
from dnnwrap.base.errors import InputError
from dnnwrap.io.audio import channels, reader
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.ffmpeg import NO_TRACK
from dnnwrap.io.audio.recording import DEFAULT_READING
from dnnwrap.io.results import suffixes
from dnnwrap.nn.model import Model, checked
from dnnwrap.tools.corpus import results
from dnnwrap.tools.corpus.batching import Batcher
from dnnwrap.tools.corpus.decoding import Decoders, sample_rate
from dnnwrap.tools.corpus.jobs import Done, Job, Outcome
from dnnwrap.tools.corpus.listing import Listing
from dnnwrap.tools.corpus.record import Line, Record, digest

if TYPE_CHECKING:
    from dnnwrap.tools.corpus.cluster import Cluster

PathLike = str | os.PathLike[str]

BATCH = 64

_FAILURES_KEPT = 1000
_FEWEST_FOR_PROCESSES, _MOST_PROCESSES = 128, 16


@dataclass(frozen=True)
class Report:
    written: int
    kept: int  # from an earlier run
    failed: int
    failures: list[Outcome]  # the first thousand
    passed_over: dict[str, int] = field(default_factory=dict)  # files in folders, by suffix


def run_corpus(
    model: Model,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    channel: Channel | None = None,
    batch: int = BATCH,
    decoders: int | None = None,
    overwrite: bool = False,
    dask: str | None = None,
    progress: Callable[[Outcome, int, int], object] | None = None,
) -> Report:
    """Save in `out` a result for each utterance of folders, manifests and files.

    `progress` is called with each outcome, the number so far and the number in all. See
    docs/corpus.md.
    """
    model, folder = checked(model), settings.parse_path("out", out)
    paths = _paths(inputs)
    channel = None if channel is None else channels.parse("channel", channel)
    batch, overwrite = checks.integer("batch", batch), checks.boolean("overwrite", overwrite)
    decoders = None if decoders is None else checks.integer("decoders", decoders, least=0)
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of three arguments, not {progress!r}.")
    if dask is not None:
        _check_dask(dask)

    with ExitStack() as owner:
        suffix = suffixes(model.interface)[0]
        listing = owner.enter_context(Listing(folder, suffix, channel, _reading(model)[0]))
        for path in paths:
            listing.add(path, may_be_pipe=dask is None)
        listing.check_no_input_is_overwritten()
        cluster = None if dask is None else _connected(owner, dask)
        _make(folder)
        record = owner.enter_context(closing(Record(folder))) if listing.is_resumable else None
        tally = _Tally(model, folder, listing, record, progress)
        jobs = tally.remaining(overwrite)
        if cluster:
            done = cluster.run(model, folder.absolute(), batch, decoders or 0, jobs)
        else:
            count = _processes(listing.count) if decoders is None else decoders
            readers = owner.enter_context(closing(Decoders(model.interface, count)))
            batches = Batcher(model, folder, batch).run(readers.decoded(jobs))
            done = owner.enter_context(closing(batches))
        for each in done:
            tally.add(each)
        return tally.finish()


class _Tally:
    """Decides what is left to do, and records and reports what is done."""

    def __init__(
        self,
        model: Model,
        out: Path,
        listing: Listing,
        record: Record | None,
        progress: Callable[[Outcome, int, int], object] | None,
    ) -> None:
        self._out, self._listing, self._record, self._progress = out, listing, record, progress
        self._model = pickling.fingerprint(model)[:32]
        self._reading, self._rate = _reading(model), sample_rate(model.interface)
        self._counts: Counter[str] = Counter()
        self._failures: list[Outcome] = []
        if record:
            listing.remember(record.lines())
        self._clean()

    def remaining(self, overwrite: bool) -> Iterator[Job]:
        for label, fault in self._listing.faults():
            self._tell(Outcome(label, "failed", error=fault))
        for job in self._listing.jobs():
            line = None if overwrite else self._listing.recorded(job.name)
            if line and line.model == self._model and self._holds(line) and self._is_of(line, job):
                self._tell(Outcome(job.label, "kept", self._out / job.name))
            else:
                yield job

    def add(self, done: Done) -> None:
        job, target = done.job, self._out / done.job.name
        for message in done.warnings:
            warnings.warn(f"{job.label}: {message}", RuntimeWarning, stacklevel=3)
        if done.error is None:
            if self._record:
                line = Line(job.name, self._model, self._digest(job), *done.stamp)
                self._record.add(line)
                self._listing.remember([line])
            self._tell(Outcome(job.label, "written", target, done.shape))
        elif job.rank and done.error == NO_TRACK:  # a video with no sound
            self._listing.pass_over(job)
        else:
            is_left = os.path.isfile(target) and not target.is_symlink()  # noqa: PTH113
            stale = f" {target} is left from an earlier run." if is_left else ""
            self._tell(Outcome(job.label, "failed", error=done.error + stale))

    def finish(self) -> Report:
        self._clean()  # after workers that died
        others = (
            line.result
            for line in self._listing.all_recorded()
            if line.model != self._model and self._holds(line)
        )
        if first := next(others, None):
            warnings.warn(
                f"{self._out} still holds {1 + sum(1 for _ in others)} results of another model, "
                f"other weights or another dtype, such as {first}. Delete them, or run their "
                "inputs again.",
                RuntimeWarning,
                stacklevel=3,
            )
        written, kept, failed = (self._counts[each] for each in ("written", "kept", "failed"))
        return Report(written, kept, failed, self._failures, dict(self._listing.passed_over))

    def _reading_of(self, job: Job) -> tuple[Channel, str]:
        return self._reading if job.channel is None else (job.channel, self._reading[1])

    def _digest(self, job: Job) -> str:
        reading = self._reading_of(job)
        return job.digest if reading == DEFAULT_READING else digest(job.digest, *reading)

    def _is_of(self, line: Line, job: Job) -> bool:
        """A result of the average and soxr stands where others would give the same samples."""
        if line.input == self._digest(job):
            return True
        if line.input != job.digest:
            return False
        return not reader.is_changed_by(job.source, *self._reading_of(job), self._rate)

    def _holds(self, line: Line) -> bool:
        """Whether the result is still the file that was recorded."""
        return results.stamp(self._out / line.result) == (line.size, line.mtime_ns)

    def _clean(self) -> None:
        if self._record:
            with self._record.alone() as is_alone:
                if is_alone:  # else they may be another run's, and still in use
                    results.remove_partials(self._out, self._listing.folders())

    def _tell(self, outcome: Outcome) -> None:
        self._counts[outcome.status] += 1
        if outcome.status == "failed" and len(self._failures) < _FAILURES_KEPT:
            self._failures.append(outcome)
        if self._progress:
            self._progress(outcome, self._counts.total(), self._listing.count)


def _reading(model: Model) -> tuple[Channel, str]:
    """Its channel and its resampler."""
    features = model.interface.features
    return (features.channel, features.resampler) if features else DEFAULT_READING


def _paths(inputs: object) -> list[Path]:
    given = (
        [inputs] if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable) else inputs
    )
    paths = [settings.parse_path("an input", each) for each in given]
    if not paths:
        raise InputError("inputs is empty. Give a folder, a manifest or some files.")
    return paths


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}.") from None


def _processes(utterances: int) -> int:
    if utterances < _FEWEST_FOR_PROCESSES:  # they take longer to start than they would save
        return 0
    return min(len(os.sched_getaffinity(0)) - 1, _MOST_PROCESSES)


def _check_dask(address: object) -> None:
    checks.text("dask, a scheduler's address,", address)
    if not find_spec("distributed"):
        raise InputError("Dask is not installed. Run: pip install 'dnnwrap[dask]'")


def _connected(owner: ExitStack, address: str) -> "Cluster":
    from dnnwrap.tools.corpus.cluster import Cluster

    return owner.enter_context(closing(Cluster(address)))
