"""A runtime's settings, from arguments or from YAML."""

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnnwrap.base import checks, shipped, strict_yaml
from dnnwrap.base.errors import InputError

PROVIDERS = ("cudnn", "kernels", "numpy")
TUNE_MODES = ("heuristic", "measure", "search")

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(ib?|b)|b|bytes?)?", re.IGNORECASE)
_HALF_A_UNIT = re.compile(rf"({_NUMBER})\s*([kmgt])", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    workspace_limit: int = 64 << 20
    arena_size: int = 0
    arena_limit: int = 2 << 30
    tune: str = "measure"
    search_trials: int = 32
    search_log: Path | None = None
    providers: tuple[str, ...] = PROVIDERS
    allow_tf32: bool = False
    max_plans: int = 1024
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.arena_size > self.arena_limit:
            raise InputError(
                f"arena_size ({format_size(self.arena_size)}) is over arena_limit "
                f"({format_size(self.arena_limit)}). Lower the one or raise the other."
            )

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "Settings":
        """Check settings as a user writes them. None stands for the default."""
        for name in values:
            if name not in _PARSERS:
                raise InputError(f"unknown setting {name!r}. {checks.suggestion(name, _PARSERS)}")
        return cls(**{k: _PARSERS[k](k, v) for k, v in values.items() if v is not None})

    def cache_folder(self) -> Path:
        chosen = self.cache_dir or os.environ.get("DNNWRAP_CACHE_DIR")
        if chosen:
            return Path(chosen).expanduser()
        import platformdirs

        return platformdirs.user_cache_path("dnnwrap")


def read_file(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings that a YAML file, or a shipped one by name, gives."""
    path = shipped.yaml_files("config").get(str(source)) or parse_path("a settings file", source)
    section = strict_yaml.read(path)
    section.check_keys(_PARSERS)
    values = {}
    for name, value in section.items():
        if value is not None:
            with section.blamed(name):
                values[name] = _PARSERS[name](name, value)
    for name in values.keys() & {"cache_dir", "search_log"}:
        values[name] = path.absolute().parent / values[name]
    return values


def merged(source: str | os.PathLike[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A file's settings, but for those that are given and not None."""
    return read_file(source) | {k: v for k, v in overrides.items() if v is not None}


def parse_size(name: str, value: object) -> int:
    """Bytes, from a number or from text such as "64MiB", "0.5 GiB" or "512MB"."""
    amount = math.nan
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        digits, prefix, unit = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        amount = float(digits) * (1000 if unit in ("b", "B") else 1024) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            amount = float(value)
    # A bare 1.5 is no count of bytes, though 0.8 times a GPU's memory is.
    lacks_unit = amount < 1000 and not amount.is_integer()
    if lacks_unit or not 0 <= amount < 2**62:
        raise InputError(
            f"{name} must be a number of bytes or a size such as '64MiB' or '2 GB', not "
            f"{checks.shown(value)}.{' Add a unit.' if lacks_unit else _ambiguity(str(value))}"
        )
    return int(amount)


def _ambiguity(size: str) -> str:
    if match := _HALF_A_UNIT.fullmatch(size.strip()):
        start = match[1] + match[2].upper()
        return f" Write {start}iB for powers of 1024, or {start}B for powers of 1000."
    if re.match(r"\s*\d+,\d", size):
        return " A comma could mark decimals or thousands: use a point, or leave it out."
    return ""


def format_size(size: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            # Rounded up, so that a size quoted as needed is enough.
            return f"{math.ceil(size * 100 / 1024**power) / 100:g} {unit}"
    return f"{size} B"


def parse_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise InputError(f"{name} must be a path, not {checks.shown(value)}.")
    try:
        os.fsencode(value)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is {value!a}, which this locale's {error.encoding} cannot spell. "
            "Set PYTHONUTF8=1, or rename the file."
        ) from None
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises on "~nobody")


def parse_device(name: str, value: object) -> str:
    device = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise InputError(
            f"{name} must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {checks.shown(value)}."
        )
    return device


def _parse_providers(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if not isinstance(value, list | tuple | set) or not value:
        given = checks.shown(value)
        raise InputError(f"{name} must list some of {', '.join(PROVIDERS)}, not {given}.")
    chosen = {checks.choice("provider", item, (*PROVIDERS, "all")) for item in value}
    return tuple(provider for provider in PROVIDERS if chosen & {provider, "all"})


_PARSERS: dict[str, Callable[[str, object], Any]] = {
    "device": parse_device,
    "workspace_limit": parse_size,
    "arena_size": parse_size,
    "arena_limit": parse_size,
    "tune": lambda name, value: checks.choice("tune mode", value, TUNE_MODES),
    "search_trials": lambda name, value: checks.integer(name, value, least=0),
    "search_log": parse_path,
    "providers": _parse_providers,
    "allow_tf32": checks.boolean,
    "max_plans": checks.integer,
    "cache_dir": parse_path,
}
NAMES = tuple(_PARSERS)
