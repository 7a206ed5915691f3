"""The utterances that a folder or a toolkit's manifest lists. Nothing here runs one."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.manifests import folders, json_lines, kaldi
from dnnwrap.io.manifests.lines import parsed, plain_path
from dnnwrap.io.manifests.utterances import Utterance

_JSON, _LISTS = (".json", ".jsonl", ".ndjson", ".manifest"), (".list", ".lst", ".txt")


def is_manifest(path: Path) -> bool:
    return _kind(path) in (".scp", "segments", *_JSON, *_LISTS)


def in_manifest(path: Path, channel: Channel) -> Iterator[Utterance]:
    """A bad line gives an utterance with a fault. `channel` is for lines that name none."""
    kind = _kind(path)
    if kind == "segments":
        return kaldi.segments(path)
    if kind == ".scp":
        if path.name in ("wav.scp", "wav.scp.gz"):
            _warn_of_segments(path.parent)
        return kaldi.recordings(path)
    as_json = partial(json_lines.parse, channel=channel)

    def either(label: str, line: str, folder: Path) -> Utterance:
        return (as_json if line.startswith("{") else plain_path)(label, line, folder)

    return parsed(path, as_json if kind in _JSON else either)


def in_folder(
    folder: Path, holds_results: Callable[[str], bool], passed_over: Counter[str]
) -> Iterator[Utterance]:
    """Its audio, or where it is a Kaldi data folder with none, what that lists."""
    others, holds_audio = Counter[str](), False
    for utterance in folders.walk(folder, holds_results, others):
        holds_audio = True
        yield utterance
    if holds_audio or not (scp := kaldi.table(folder, "wav.scp")):
        passed_over += others
        _warn_of_segments(folder)
    elif segments := kaldi.table(folder, "segments"):
        yield from kaldi.segments(segments)
    else:
        yield from kaldi.recordings(scp)


def _kind(path: Path) -> str:
    name = path.name.lower().removesuffix(".gz")
    return os.path.splitext(name)[1] or name  # noqa: PTH122 (of text)


def _warn_of_segments(folder: Path) -> None:
    if kaldi.table(folder, "wav.scp") and (segments := kaldi.table(folder, "segments")):
        warnings.warn(
            f"{segments} is not read, so each result is a whole recording's. To run the segments, "
            "give that file as the input.",
            RuntimeWarning,
            stacklevel=1,
        )
