"""A line of NeMo's, WeNet's or lhotse's manifests. Its keys tell whose it is."""

from pathlib import Path

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio import reader
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.reader import Source
from dnnwrap.io.audio.recording import Segment
from dnnwrap.io.manifests import fields, kaldi, lhotse
from dnnwrap.io.manifests.fields import Fields
from dnnwrap.io.manifests.utterances import Utterance, between, id_of_path, located

_NEMO_PATH = ("audio_filepath", "audio_filename")


def parse(label: str, line: str, folder: Path, channel: Channel) -> Utterance:
    given = fields.parse(line)
    if given.get(*_NEMO_PATH) is not None:
        return _nemo(label, given, folder)
    if given.get("wav") is not None:
        return _wenet(label, given, folder)
    if given.get("sources") is not None:
        return lhotse.recording(label, given, folder, channel)
    if given.get("recording") is not None or str(given.get("type")).endswith("Cut"):
        return lhotse.cut(label, given, folder, channel)
    raise InputError(
        "audio_filepath is missing, and so are WeNet's wav and lhotse's sources and recording. "
        "Give a manifest that names the audio."
    )


def _nemo(label: str, given: Fields, folder: Path) -> Utterance:
    written = given.text(*_NEMO_PATH, what="one path")
    given.refuse("trim", "normalize_db", "ref_channel")
    offset, duration = given.seconds("offset"), given.seconds("duration") or None
    selected = given.channels("channel_selector")
    channel = selected[0] if selected else None
    if len(selected) > 1:
        given.refuse("channel_selector")
    source, name = Source(located(written, folder)), id_of_path(written, folder)
    if offset is not None:
        end = "end" if duration is None else f"{(offset + duration) * 1000:08.0f}"
        name += f"_{offset * 1000:08.0f}-{end}"
    # The only channel of a file is the file.
    if isinstance(channel, int) and (channel or reader.is_changed_by(source, 0, "soxr")):
        name += f"_ch{channel}"
    return Utterance(f"{label}: {written}", name, source, Segment(offset, duration), channel)


def _wenet(label: str, given: Fields, folder: Path) -> Utterance:
    given.refuse("vad", "speed", "offset", "channel", "channel_selector")
    whole = kaldi.entry(
        label, given.text("key"), given.text("wav", what="one path").strip(), folder
    )
    start, end = given.get("start"), given.get("end")
    if start is None and end is None:
        return whole
    return whole._replace(segment=between(start, end, is_rounded=False))
