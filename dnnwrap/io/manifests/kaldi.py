"""Kaldi's wav.scp and segments."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio.reader import Source
from dnnwrap.io.manifests import pipes
from dnnwrap.io.manifests.lines import labelled, parsed
from dnnwrap.io.manifests.utterances import Utterance, between, legible, located, unquoted

_IN_ARCHIVE = re.compile(r"(.+):([0-9]{1,18})(\[.*\])?")


def table(folder: Path, name: str) -> Path | None:
    """A data folder's file of that name, which may be gzipped."""
    return next(filter(os.path.isfile, (folder / name, folder / f"{name}.gz")), None)


def recordings(path: Path) -> Iterator[Utterance]:
    return parsed(path, _recording)


def segments(path: Path) -> Iterator[Utterance]:
    import sqlite3

    scp = table(path.parent, "wav.scp")
    if scp is None:
        raise InputError(f"{path} has no wav.scp beside it to name its recordings. Put one there.")
    with closing(sqlite3.connect("")) as index:  # a temporary file, since there may be millions
        index.execute("CREATE TABLE lines (id TEXT, rest TEXT, label TEXT, PRIMARY KEY (id, rest))")
        rows = ((*_id_and_rest(line), os.fsencode(label)) for label, line in labelled(scp))
        index.executemany("INSERT OR IGNORE INTO lines VALUES (?, ?, ?)", rows)

        def recording(name: str, folder: Path) -> Utterance:
            found = index.execute("SELECT rest, label FROM lines WHERE id = ? LIMIT 2", (name,))
            match [(rest, os.fsdecode(label)) for rest, label in found]:
                case [(rest, label)]:
                    try:
                        return _recording(label, f"{name} {rest}", folder)
                    except InputError as error:
                        raise InputError(f"{label}: {error}") from None
                case [(_, first), (_, second)]:
                    raise InputError(f"{name} is both {first} and {second}. Keep one.")
            raise InputError(f"{scp} has no recording {name!r:.200}. Add it there.")

        def segment(label: str, line: str, folder: Path) -> Utterance:
            fields = line.split()
            if len(fields) not in (4, 5) or not re.fullmatch("[0-9]{0,4}", "".join(fields[4:])):
                raise InputError(
                    "expected an id, a recording, a start, an end and perhaps a channel's number, "
                    f"with spaces between, not {line!r:.200}."
                )
            name, whole, start, end, *channel = fields
            found = recording(whole, folder)._replace(
                label=f"{label}: {name}", id=legible(name), segment=between(start, end, True)
            )
            return found.of_channel(int(channel[0])) if channel else found

        yield from parsed(path, segment)


def entry(label: str, name: str, written: str, folder: Path) -> Utterance:
    """From a path, a place in an archive, or a command that ends in a pipe."""
    if written.endswith("|") or written.startswith("|"):
        return piped(label, name, written, folder)
    if written == "-":
        raise InputError("'-' stands for standard input, which is not read. Give a file's path.")
    written, start = unquoted(written), None
    label = f"{label}: {written}"
    if archived := _IN_ARCHIVE.fullmatch(written):
        if archived[3]:
            raise InputError(f"{written} is a range of a matrix. Give the audio's wav.scp.")
        written, start = archived[1], int(archived[2])
    return Utterance(label, legible(name), Source(located(written, folder), start))


def piped(label: str, name: str, command: str, folder: Path) -> Utterance:
    written, channel, rate, most_channels = pipes.understood(command)
    source = Source(located(written, folder), None, rate, most_channels)
    return Utterance(f"{label}: {written}", legible(name), source, channel=channel)


def _recording(label: str, line: str, folder: Path) -> Utterance:
    name, rest = _id_and_rest(line)
    if not rest:
        raise InputError(f"expected an id, a space and a path, not {line!r:.80}.")
    return entry(label, name, rest, folder)


def _id_and_rest(line: str) -> tuple[str, str]:
    name, *rest = line.split(None, 1)
    return name, "".join(rest)
