"""Finding a model's keys among a checkpoint's: under which prefix, and in whose spelling."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from dnnwrap import checks
from dnnwrap.errors import InputError

Spelling = Mapping[str, str]

# Where one of these lies beside a layer that has no use for it, the layer is another one.
_TELLING_TENSORS = ("weight", "bias", "running_mean")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Place(NamedTuple):
    prefix: str  # "", or a path that ends in a dot
    spelling: Spelling

    def key(self, ours: str) -> str:
        """The longest start of the key that the spelling has is replaced."""
        parts = ours.split(".")
        for count in range(len(parts), 0, -1):
            if theirs := self.spelling.get(".".join(parts[:count])):
                return self.prefix + ".".join([theirs, *parts[count:]])
        return self.prefix + ours


class Finder:
    def __init__(self, keys: Collection[str], spellings: Sequence[Spelling]) -> None:
        self._keys = keys
        self._spellings = [{}, *spellings]
        self._by_ending: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            self._by_ending[key.rpartition(".")[2]].append(f".{key}")

    def required(self, wanted: Sequence[str], given: str | None, preferred: str | None) -> Place:
        """`given` and `preferred` are prefixes, or the ends of them."""
        hits = list(self._hits(wanted))
        if given is not None:
            hits = _under(given, hits) or [(Place(_dotted(given), {}), 0)]
        elif preferred is not None:
            hits = _under(preferred, hits) or hits
        return self._whole(wanted, hits)

    def optional(self, wanted: Sequence[str], main: Place, is_only_model: bool) -> Place | None:
        """Upstream may keep an optional layer above the others."""
        hits = list(self._hits(wanted))
        above = [len(place.prefix) for place, _ in hits if main.prefix.startswith(place.prefix)]
        if above:
            nearest = main.prefix[: max(above)]
            return self._whole(wanted, [hit for hit in hits if hit[0].prefix == nearest])
        return self._whole(wanted, hits) if hits and is_only_model else None

    def check_nothing_is_overlooked(
        self, place: Place, layers: Mapping[str, Collection[str]]
    ) -> None:
        """Variants of a model can hold all of each other's keys, in the same shapes."""
        taken = {place.key(f"{name}.{key}") for name, keys in layers.items() for key in keys}
        for name, keys in layers.items():
            for tensor in _TELLING_TENSORS if keys else ():
                if (key := place.key(f"{name}.{tensor}")) in self._keys and key not in taken:
                    raise InputError(
                        f"the weights hold {key!r}, but layer {name!r} has no {tensor}. They are "
                        "for another variant of this model: load that one, or change the layer."
                    )
        patterns, start = {_NUMBER.sub("#", key) for key in taken}, place.prefix
        others = (key for key in self._keys if key.startswith(start) and key not in taken)
        if further := [repr(key) for key in others if _NUMBER.sub("#", key) in patterns]:
            warnings.warn(
                f"the weights hold {checks.listing(further, most=2)}, which the model has no "
                "layers for. They may be for a deeper variant of it.",
                stacklevel=4,
            )

    def _hits(self, wanted: Sequence[str]) -> Iterator[tuple[Place, int]]:
        """Each place that holds some of the keys, with how many."""
        seen = []
        for spelling in self._spellings:
            spelled = list(map(Place(".", spelling).key, wanted))
            if spelled not in seen:
                seen.append(spelled)
                counts = Counter(
                    found[1 : len(found) - len(key) + 1]
                    for key in spelled
                    for found in self._by_ending[key.rpartition(".")[2]]
                    if found.endswith(key)
                )
                yield from ((Place(prefix, spelling), count) for prefix, count in counts.items())

    def _whole(self, wanted: Sequence[str], hits: Sequence[tuple[Place, int]]) -> Place:
        prefixes = sorted({place.prefix for place, count in hits if count == len(wanted)})
        if len(prefixes) > 1:
            raise InputError(
                f"the weights are there {len(prefixes)} times, under "
                f"{checks.listing([repr(each) for each in prefixes])}. Choose one with prefix."
            )
        place, _ = max(hits, key=lambda hit: hit[1], default=(Place("", {}), 0))
        spelled = list(map(place.key, wanted))
        if missing := [key for key in spelled if key not in self._keys]:
            others = sorted(set(self._keys) - set(spelled))
            near = checks.nearest(missing[0], others, count=3, cutoff=0)
            hint = f"The nearest keys there are {', '.join(map(repr, near))}. " if near else ""
            raise InputError(
                f"the weights lack {checks.listing([repr(key) for key in missing])}. {hint}"
                "Check that they are this model's."
            )
        return place


def _dotted(prefix: str) -> str:
    return prefix and prefix.removesuffix(".") + "."


def _under(prefix: str, hits: Sequence[tuple[Place, int]]) -> list[tuple[Place, int]]:
    dotted = _dotted(prefix)
    exact = [hit for hit in hits if hit[0].prefix == dotted]
    return exact or [hit for hit in hits if dotted and hit[0].prefix.endswith(f".{dotted}")]
