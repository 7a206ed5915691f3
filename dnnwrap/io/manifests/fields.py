"""A JSON object on a manifest's line."""

import json
from typing import Any

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio import channels
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.manifests import utterances


class Fields:
    """A key that is given twice is an error only if it is read. null is as no key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        self._pairs = pairs

    def __repr__(self) -> str:
        return repr(dict(self._pairs))

    def get(self, *spellings: str) -> Any:
        values = [value for key, value in self._pairs if key in spellings]
        if any(value != values[0] for value in values[1:]):
            first, last = (f"{each!r:.80}" for each in (values[0], values[-1]))
            raise InputError(f"{spellings[0]} is both {first} and {last}. Keep one.")
        return values[0] if values else None

    def text(self, *spellings: str, what: str = "text") -> str:
        value = self.get(*spellings)
        if not isinstance(value, str) or not value:
            found = "is missing" if value is None else f"must be {what}, not {value!r:.80}"
            raise InputError(f"{spellings[0]} {found}.")
        return value

    def seconds(self, key: str) -> float | None:
        value = self.get(key)
        return None if value is None else utterances.seconds(key, value)

    def channels(self, key: str) -> list[Channel]:
        """Of a key that holds one, or a list."""
        value = self.get(key)
        given = [] if value is None else value if isinstance(value, list) else [value]
        return [channels.parse(key, _integer(each)) for each in given]

    def refuse(self, *keys: str) -> None:
        """Keys that change the audio, in ways that are not followed."""
        for key in keys:
            if (value := self.get(key)) not in (None, [], "") and value is not False:
                raise InputError(
                    f"{key} is {value!r:.120}, which would change the audio, and dnnwrap does not "
                    "follow it. Save the audio that it gives, or remove the key."
                )


def parse(line: str) -> Fields:
    try:
        fields = json.loads(line, object_pairs_hook=Fields, parse_int=float, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"it is not valid JSON: {getattr(error, 'msg', 'nested too deep')} at column "
            f"{getattr(error, 'colno', 1)}. Write one object on each line."
        ) from None
    if not isinstance(fields, Fields):
        raise InputError(f"expected a JSON object, not {line!r:.80}.")
    return fields


def _integer(value: object) -> object:
    if isinstance(value, str) and value.isascii() and value.isdigit():
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
