"""What a line of any manifest comes to, and the values that they all hold."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.reader import Source
from dnnwrap.io.audio.recording import Segment

_MOST_SECONDS = 1e9
_NUMBER = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Utterance(NamedTuple):
    label: str  # how messages name it
    id: str = ""  # unchecked
    source: Source = Source("")
    segment: Segment = Segment()
    channel: Channel | None = None
    rank: int = 0  # of two files with one id, the higher is passed over
    fault: str | None = None  # why it cannot be run

    def of_channel(self, channel: int) -> "Utterance":
        """Counted among those that its pipe gives, which is one if that has chosen already."""
        if self.channel is not None and channel:
            raise InputError(f"it has no channel {channel}, since its command gives only one.")
        return self._replace(channel=channel) if self.channel is None else self


def seconds(name: str, value: object) -> float:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = float(value)
    if not (isinstance(value, float) and 0 <= value < _MOST_SECONDS):
        raise InputError(f"{name} must be a number of seconds such as 1.5, not {value!r:.80}.")
    return abs(value)


def between(start: object, end: object, is_rounded: bool) -> Segment:
    """An end of -1 is the recording's."""
    first = seconds("the start", start)
    last = None if re.fullmatch(r"-1(\.0*)?", str(end)) else seconds("the end", end)
    if last is not None and last <= first:
        raise InputError(f"it ends at {last:g} s, which is not after its start at {first:g} s.")
    return Segment(first, end=last, is_rounded=is_rounded)


def id_of_path(written: str, folder: Path) -> str:
    """It depends on no other line, so a manifest can grow, or be run in parts."""
    path = Path(os.path.abspath(folder / _expanded(written)))  # noqa: PTH100 (it removes "..")
    base = Path(os.path.abspath(folder))  # noqa: PTH100
    below = path.relative_to(base if path.is_relative_to(base) else path.anchor)
    return os.path.splitext(below)[0]  # noqa: PTH122 (with_suffix raises without a name)


def located(written: str, folder: Path) -> str:
    """Kaldi starts from the working folder, and NeMo from there or from the manifest's."""
    path = _expanded(legible(written))
    if path.startswith(os.sep):
        return path
    beside = str(folder / path)
    found = {os.path.realpath(each): each for each in (path, beside) if os.path.exists(each)}  # noqa: PTH110
    if len(found) > 1:
        raise InputError(
            f"{written} is both in the working folder and beside the manifest. Give its absolute "
            "path, or run from the manifest's folder."
        )
    if not found:
        raise InputError(
            f"{written:.1000} is neither in the working folder nor beside the manifest. Check the "
            "path."
        )
    return found.popitem()[1]


def unquoted(written: str) -> str:
    is_quoted = len(written) > 2 and written[0] == written[-1] and written[0] in "\"'"
    return written[1:-1] if is_quoted else written


def legible(text: str) -> str:
    if "\ufffd" in text:
        raise InputError(f"{text!r:.200} is not in UTF-8 or UTF-16. Save the file as UTF-8.")
    if re.search("[\0-\x1f\ud800-\udc7f\udd00-\udfff]", text):
        raise InputError(
            f"{text!r:.200} holds a control character. Remove it, and in JSON write paths with /."
        )
    return text


def _expanded(written: str) -> str:
    return os.path.expanduser(written)  # noqa: PTH111 (Path.expanduser raises on "~nobody")
