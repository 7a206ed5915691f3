"""The audio and saved features below a folder, by their suffixes."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from dnnwrap.io.audio.reader import Source
from dnnwrap.io.manifests.utterances import Utterance

# Two of these with one stem are an error.
_USUAL = (
    *(".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp3", ".npy", ".oga", ".ogg", ".opus"),
    *(".rf64", ".sph", ".w64", ".wav", ".wave"),
)
# These often lie beside audio that was made from them, so each yields to all that are before it.
_FURTHER = (
    *(".wv1", ".wv2", ".nist", ".shn", ".snd", ".voc", ".ape", ".tta", ".wv", ".m4a", ".m4b"),
    *(".aac", ".wma", ".mka", ".weba", ".spx", ".amr", ".awb", ".mp2", ".mpga", ".ac3", ".eac3"),
    *(".webm", ".mp4", ".m4v", ".mov", ".mkv", ".3gp", ".3g2", ".ogv", ".avi", ".flv"),
    *(".wmv", ".asf", ".mpg", ".mpeg", ".m2ts"),
)
_RANKS = dict.fromkeys(_USUAL, 0) | {suffix: rank for rank, suffix in enumerate(_FURTHER, 1)}


def walk(
    folder: Path, holds_results: Callable[[str], bool], passed_over: Counter[str]
) -> Iterator[Utterance]:
    """In no order, without hidden names or results. Links are followed, but never in a circle."""

    def below(here: Path, above: tuple[str, ...], has_results: bool) -> Iterator[Utterance]:
        real = os.path.realpath(here)
        if real in above:
            return
        has_results |= bool(above) and holds_results(real)  # they may lie beside their audio
        try:
            with os.scandir(here) as entries:
                for path in (here / each.name for each in entries if each.name[0] != "."):
                    suffix = path.suffix.lower()
                    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise)
                        yield from below(path, (*above, real), has_results)
                    elif suffix not in _RANKS:
                        passed_over[suffix] += 1
                    elif not (has_results and suffix == ".npy"):
                        name = str(path.relative_to(folder).with_suffix(""))
                        yield Utterance(str(path), name, Source(str(path)), rank=_RANKS[suffix])
        except OSError as error:
            yield Utterance(str(here), fault=f"cannot list it: {error.strerror}.")

    return below(folder, (), False)
