"""Finding a model's keys among a checkpoint's: under which prefix, and in whose spelling."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError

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


_Hits = Sequence[tuple[Place, int]]


class Finder:
    """Finds the layers that a model must have, and then others in relation to those."""

    def __init__(
        self,
        keys: Mapping[str, Sequence[str]],
        spellings: Sequence[Spelling],
        wanted: Sequence[str],
        given: str | None,
        preferred: str | None,
    ) -> None:
        """`keys` is from `stored_keys`. `given` and `preferred` are prefixes, or parts of them."""
        self._keys = keys
        self._spellings = [{}, *spellings]
        self._by_ending: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            self._by_ending[key.rpartition(".")[2]].append(f".{key}")
        hits = list(self._hits(wanted))
        self._copies = _whole_prefixes(wanted, hits)
        self._found: list[Place] = []
        self.warnings: list[str] = []
        if given is not None:
            hits = _under(given, wanted, hits) or [(Place(_dotted(given), {}), 0)]
        elif preferred is not None:
            hits = _under(preferred, wanted, hits) or hits
        self.place = self._whole(wanted, hits)

    def optional(self, wanted: Sequence[str]) -> Place | None:
        """Upstream may keep an optional layer above the others, or beside them by its own name."""
        hits, main = list(self._hits(wanted)), self.place.prefix
        if above := [len(place.prefix) for place, _ in hits if main.startswith(place.prefix)]:
            return self._whole(wanted, [hit for hit in hits if hit[0].prefix == main[: max(above)]])
        by_own_name = [hit for hit in hits if not hit[0].spelling]
        if len(self._copies) == 1 and len(by_own_name) == 1:
            return self._whole(wanted, by_own_name)
        if hits:
            self.warnings.append(
                f"{hits[0][0].key(wanted[0])!r} is not used, since it lies apart from the model "
                f"under {main!r}. If it belongs there, pass cmvn or move the keys."
            )
        return None

    def check_variant(self, layers: Mapping[str, Collection[str]]) -> None:
        """Variants of a model can hold all of each other's keys, in the same shapes."""
        place = self.place
        taken = {place.key(f"{name}.{key}") for name, keys in layers.items() for key in keys}
        for name, keys in layers.items():
            for tensor in _TELLING_TENSORS if keys else ():
                if (key := place.key(f"{name}.{tensor}")) in self._keys and key not in taken:
                    raise _other_variant(key, f"layer {name!r} has no {tensor}")

        ours = {key.removeprefix(place.prefix) for key in taken}
        patterns = {_NUMBER.sub("#", key) for key in ours}
        blocks = {key[: number.end()] for key in ours for number in _NUMBER.finditer(key)}
        for key in self._keys:
            if key in taken or not key.startswith(place.prefix) or not key.endswith(".weight"):
                continue
            own = key.removeprefix(place.prefix)
            block = own[: max((number.end() for number in _NUMBER.finditer(own)), default=0)]
            if block in blocks and _NUMBER.sub("#", own) in patterns:
                raise _other_variant(key, f"the model's {block!r} has no such layer")

    def warn_of_unused(self, wanted: Iterable[str], stops_before: Iterable[str]) -> None:
        """Of what lies under the model's prefix. `wanted` are its keys, the optional ones too."""
        prefix = self.place.prefix
        places = [*self._found, *(Place(prefix, each) for each in self._spellings)]
        spelled = {place.key(key) for key in wanted for place in places}
        used = {each for key in spelled for each in (key, *self._keys.get(key, ()))}
        others = [copy for copy in self._copies if len(copy) > len(prefix)]
        apart = (*others, *(prefix + _dotted(start) for start in stops_before))
        by_module = defaultdict(list)
        for key in dict.fromkeys(each for stored in self._keys.values() for each in stored):
            is_modelled = key.startswith(prefix) and not f"{key}.".startswith(apart)
            if is_modelled and key not in used and not key.endswith("num_batches_tracked"):
                by_module[key.removeprefix(prefix).partition(".")[0]].append(repr(key))
        # By turns, so that a list that is cut short still names each module.
        unused = [key for keys in zip_longest(*by_module.values()) for key in keys if key]
        if unused:
            self.warnings.append(
                f"the weights hold {checks.listing(unused, most=8)}, which the model does not "
                "use, so they may be for another variant. If it stops before them, list them "
                "under stops_before in its file."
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

    def _whole(self, wanted: Sequence[str], hits: _Hits) -> Place:
        prefixes = _whole_prefixes(wanted, hits)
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
        self._found.append(place)
        return place


def _dotted(prefix: str) -> str:
    return prefix and prefix.removesuffix(".") + "."


def _whole_prefixes(wanted: Sequence[str], hits: _Hits) -> list[str]:
    return sorted({place.prefix for place, count in hits if count == len(wanted)})


def _under(prefix: str, wanted: Sequence[str], hits: _Hits) -> list[tuple[Place, int]]:
    """Those with just this prefix, unless only one that holds it as a part has all the keys."""
    dotted = _dotted(prefix)
    exact = [hit for hit in hits if hit[0].prefix == dotted]
    if not dotted or _whole_prefixes(wanted, exact):
        return exact
    return [hit for hit in hits if f".{dotted}" in f".{hit[0].prefix}"]


def _other_variant(key: str, fault: str) -> InputError:
    return InputError(f"the weights hold {key!r}, but {fault}. They are for another variant.")
