"""Commands that only decode a file, as a wav.scp has them. They are understood, and never run."""

import re
import shlex
from itertools import groupby
from pathlib import PurePosixPath
from typing import NamedTuple

from dnnwrap.base.errors import InputError
from dnnwrap.base.samples import HIGHEST_RATE, LOWEST_RATE
from dnnwrap.io.audio.channels import AVERAGE, Channel

_RATE = r"(?P<rate>[0-9]{1,7}(\.[0-9]{1,3})?k?)"
# Each program's arguments that leave the sound as it is, but for what a named group says: the
# `rate`, a `mix` of all channels, one channel by its `index` from 0 or its `number` from 1, or an
# output that is `mono`, or `wide`r than 16 bits.
_ARGUMENTS = {
    "flac": (r"-[cdsf]+", r"--(decode|stdout|force|(totally-)?silent)"),
    "sph2pipe": (r"-f (wav|rif|sph)", r"-p", r"-c ?(?P<number>[12])"),
    "sox": (
        r"-[qDRsL]|-V[0-9]?|--(no-dither|no-show-progress)",
        r"(-t|--type)[ =]?\.?(wav|wavpcm|flac|sph|nist|aiff?|au|mp3|ogg|vorbis|opus)",
        r"(-b|--bits)[ =]?16|(-e|--encoding)[ =]?signed(-integer)?",
        r"(?P<wide>(-b|--bits)[ =]?(24|32)|(-e|--encoding)[ =]?float(ing-point)?)",
        rf"((-r|--rate)[ =]?|rate (-[hv] )?(-L )?){_RATE}",
        r"(?P<mix>channels 1|remix -)",
        r"(?P<mono>(-c|--channels)[ =]?1)",
        r"remix (?P<number>[1-9][0-9]?)",
    ),
    "ffmpeg": (
        r"-(i|y|vn|nostdin|nostats|hide_banner|bitexact)",
        r"-(v|loglevel|threads|ab|b:a|map_metadata) \S+",
        r"-f (wav|flac)|-map 0:a(:0)?",
        r"-(acodec|c:a|codec:a) (pcm_s16le|flac)|-sample_fmt s16",
        r"(?P<wide>-(acodec|c:a|codec:a) pcm_(s24|s32|f32)le)",
        rf"-ar {_RATE}",
        r"(?P<mono>-ac 1)",
        r"(-map_channel 0\.0\.|-(af|filter:a) pan=(mono|1c) ?\| ?c0 ?= ?c)(?P<index>[0-9]{1,2})",
    ),
}
_MOST_WORDS = 4  # in one of those
_NAME_THEIR_OUTPUT = ("sox", "ffmpeg")
_STANDARD_STREAM = re.compile(r"-|pipe:[01]?|/dev/std(in|out)")
_IDLE_REDIRECTION = re.compile(r"\s(2>|<)\s*/dev/null\b")


class Decoding(NamedTuple):
    path: str
    channel: Channel | None = None
    rate: int | None = None
    most_channels: int | None = None


class _Unknown(Exception):
    """What a command has that is not understood."""


def understood(command: str) -> Decoding:
    try:
        decoding = None
        for words in _stages(command):
            decoding = _after(decoding, words)
        if decoding is None:
            raise _Unknown("it names no program")
    except _Unknown as cause:
        raise InputError(
            f"{command!r:.200} is a command, and dnnwrap runs none. It follows those that only "
            f"convert a file or pick a channel ({', '.join(_ARGUMENTS)}), but here {cause}. Give "
            "the file's own path, or save the command's output."
        ) from None
    return decoding


def _stages(command: str) -> list[list[str]]:
    if command.startswith("|"):
        raise _Unknown("it starts with a pipe")
    lexer = shlex.shlex(_IDLE_REDIRECTION.sub("", command), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return [list(words) for is_pipe, words in groupby(lexer, "|".__eq__) if not is_pipe]
    except ValueError:
        raise _Unknown("a quote is not closed") from None


def _after(before: Decoding | None, words: list[str]) -> Decoding:
    """What one program makes of a file, or of the output of the one before it."""
    program = PurePosixPath(words[0]).name
    files, found = _arguments(program, words[1:])
    outputs = files[1:]
    if len(outputs) != (program in _NAME_THEIR_OUTPUT) or not all(map(_is_stream, outputs)):
        extra = next((each for each in outputs if not _is_stream(each)), None)
        raise _Unknown(f"{program} has {extra!r:.80}" if extra else f"{program} has no one output")
    if not files or _is_stream(files[0]) != (before is not None):
        raise _Unknown(f"{program} does not read {'the pipe' if before else 'a file'}")
    path, channel, rate, most_channels = before or Decoding(files[0])
    for kind, value in sorted(found, key=lambda each: each[0] == "mono"):  # after the effects
        if kind == "rate":
            rate = _rate(value, rate)
        elif kind == "wide":
            if rate or "rate" in dict(found):
                raise _Unknown("it is resampled to more than 16 bits")
        elif kind in ("mix", "mono"):
            if channel is None:  # FFmpeg weights more than two channels by their layout
                channel, most_channels = AVERAGE, 2 if program == "ffmpeg" else None
        elif channel is None:
            channel = int(value) - (kind == "number")
        elif int(value) != (kind == "number"):
            raise _Unknown("a second channel is picked from one")
    return Decoding(path, channel, rate, most_channels)


def _arguments(program: str, words: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Its files, and the named groups that its other arguments match."""
    if program not in _ARGUMENTS:
        raise _Unknown(f"the program is {program!r:.80}")
    files, found, at = list[str](), list[tuple[str, str]](), 0
    while at < len(words):
        matches = (
            (count, match)
            for count in range(_MOST_WORDS, 0, -1)
            for pattern in _ARGUMENTS[program]
            if (match := re.fullmatch(pattern, " ".join(words[at : at + count])))
        )
        count, match = next(matches, (1, None))
        if match is None and re.match(r"-.|[();<>&|]+$", words[at]):
            raise _Unknown(f"{program} has {' '.join(words[at : at + 2])!r:.80}")
        if match is None:
            files.append(words[at])
        elif not files and "rate" in match.groupdict():  # which would change the speed
            raise _Unknown(f"{program} is told the input's rate")
        else:
            found += match.groupdict().items()
        at += count
    return files, found


def _rate(written: str, earlier: int | None) -> int:
    rate = round(float(written.removesuffix("k")) * (1000 if written.endswith("k") else 1))
    if earlier not in (None, rate):
        raise _Unknown("it is resampled twice")
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise _Unknown(f"the rate is {rate} Hz")
    return rate


def _is_stream(name: str) -> bool:
    return bool(_STANDARD_STREAM.fullmatch(name))
