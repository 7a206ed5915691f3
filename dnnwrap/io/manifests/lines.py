"""A manifest's lines, of which a bad one fails alone."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from dnnwrap.base.errors import InputError
from dnnwrap.io import texts
from dnnwrap.io.audio.reader import Source
from dnnwrap.io.faults import FileFault, reading
from dnnwrap.io.manifests.utterances import Utterance, id_of_path, located, unquoted

LONGEST_LINE = 1 << 20
_JSON_DOCUMENT = re.compile(r'\{$|\[\s*([\[{"\]]|$)')

Parse = Callable[[str, str, Path], Utterance]  # of a label, a line and the manifest's folder


def labelled(path: Path) -> Iterator[tuple[str, str]]:
    """Without blank lines and comments."""
    is_first = True
    with reading(path):
        for number, raw in enumerate(texts.lines(path, LONGEST_LINE), 1):
            line = raw.lstrip("\ufeff").strip()  # files that were joined keep their marks
            if not line or line.split(None, 1)[0] == "#":
                continue
            if is_first and _JSON_DOCUMENT.match(line):
                raise FileFault(
                    "is one JSON document, but a manifest has a whole object on each line. "
                    "Convert it with `jq -c`, or `jq -c '.[]'` for a list."
                )
            is_first = False  # later, such a line is only a bad one
            yield f"{path}, line {number}", line


def parsed(path: Path, parse: Parse) -> Iterator[Utterance]:
    for label, line in labelled(path):
        try:
            yield parse(label, line, path.parent)
        except InputError as error:
            yield Utterance(label, fault=str(error))


def plain_path(label: str, line: str, folder: Path) -> Utterance:
    written = unquoted(line)
    source = Source(located(written, folder))
    return Utterance(f"{label}: {written}", id_of_path(written, folder), source)
