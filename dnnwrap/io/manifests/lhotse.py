"""lhotse's recordings, and the cuts that are one stretch of one."""

from pathlib import Path

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio.channels import AVERAGE, Channel
from dnnwrap.io.audio.reader import Source
from dnnwrap.io.audio.recording import Segment
from dnnwrap.io.manifests import kaldi
from dnnwrap.io.manifests.fields import Fields
from dnnwrap.io.manifests.utterances import Utterance, legible, located, seconds

_SIMPLE_CUTS = ("MonoCut", "MultiCut", "Cut", None)
_SAVE = "Save the audio with lhotse's save_audios, and give the manifest that it returns."


def recording(label: str, given: Fields, folder: Path, default: Channel) -> Utterance:
    return _audio(label, given.text("id"), given, given.channels("channel_ids"), folder, default)


def cut(label: str, given: Fields, folder: Path, default: Channel) -> Utterance:
    if (kind := given.get("type")) not in _SIMPLE_CUTS:
        raise InputError(f"it is a {kind!s:.80}, and no one stretch of a recording. {_SAVE}")
    whole = given.get("recording")
    if not isinstance(whole, Fields):
        raise InputError("the cut has no recording. Give cuts that keep theirs.")
    start, duration = (seconds(key, given.get(key)) for key in ("start", "duration"))
    wanted = given.channels("channel") or whole.channels("channel_ids")
    found = _audio(
        label, given.text("id"), whole, wanted, folder, 0 if len(wanted) == 1 else default
    )
    return found._replace(segment=Segment(start, duration, is_rounded=True))


def _audio(
    label: str, name: str, whole: Fields, wanted: list[Channel], folder: Path, default: Channel
) -> Utterance:
    """Channels have ids, and each source lists those of its file, in order."""
    whole.refuse("transforms")
    sources = whole.get("sources")
    if not isinstance(sources, list) or not all(isinstance(each, Fields) for each in sources):
        raise InputError(f"sources must be a list of objects, not {sources!r:.80}.")
    wanted = wanted or [each for source in sources for each in source.channels("channels")]
    if default != AVERAGE:
        if default >= len(wanted):
            raise InputError(f"it has no channel {default}: it has {len(wanted)}, counted from 0.")
        wanted = [wanted[default]]
    for source in sources:
        held = source.channels("channels")
        if len(wanted) == 1 and wanted[0] in held:
            return _source(label, name, source, folder).of_channel(held.index(wanted[0]))
        if set(held) == set(wanted):
            return _source(label, name, source, folder)
    raise InputError(
        f"no one source has just the channels {wanted!r:.80}. Choose one that a source has, with "
        "channel= or --channel."
    )


def _source(label: str, name: str, source: Fields, folder: Path) -> Utterance:
    kind = source.text("type")
    if kind not in ("file", "command"):
        raise InputError(f"its source is of type {kind!r:.80}, and only files are read. {_SAVE}")
    written = source.text("source")
    if kind == "command":
        return kaldi.piped(label, name, written, folder)
    return Utterance(f"{label}: {written}", legible(name), Source(located(written, folder)))
