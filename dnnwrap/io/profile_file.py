"""A device's profile as YAML. docs/formats.md has the format."""

import json
import os
import warnings
from dataclasses import replace

import yaml

from dnnwrap.backends.profiles import Gpu, Profile
from dnnwrap.base import checks, settings, shipped, strict_yaml
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.tuning import records
from dnnwrap.tuning.partition import Partition
from dnnwrap.tuning.records import TuningRecord

FORMAT = 1

_ROOM_FOR_CHOICES = strict_yaml.MAX_BYTES * 9 // 10  # an editor may add to the file
_GPU_KEYS = ("capability", "memory", "multiprocessors", "shared_memory", "cudnn")


def read(source: str | os.PathLike[str]) -> Profile:
    """A shipped profile by name, or a file."""
    names = shipped.yaml_files("config/profiles")
    path = names.get(str(source).lower()) or settings.parse_path("profile", source)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(
            f"there is no profile {str(source)!r}. {checks.suggestion(source, names)} "
            "dnnwrap doctor --save-profile FILE makes one of another GPU."
        )
    top = strict_yaml.read(path)
    if "format" in top and (top["format"] is True or top["format"] != FORMAT):
        with top.blamed("format"):
            found = checks.integer("format", top["format"])
            raise InputError(f"format is {found}, but this dnnwrap reads {FORMAT}. Upgrade it.")
    top.check_keys(("format", "device", "name", "gpu", "versions", "choices"), ["format", "device"])
    with top.blamed("device"):
        is_gpu = checks.choice("device", top["device"], ("cuda", "cpu")) == "cuda"
    if is_gpu:
        top.check_keys(top, required=["name", "gpu"])
    elif "gpu" in top:
        raise top.error("a profile with device: cpu describes no gpu.", "gpu")
    with top.blamed("name"):
        name = checks.text("name", top["name"]) if "name" in top else None
    gpu = _gpu(top.section("gpu")) if is_gpu else None
    return Profile(name, gpu, tuple(_texts(top, "versions")), _records(top))


def text_of(profile: Profile) -> str:
    """The choices that were used last are kept, where not all of them fit in a file."""
    top: dict[str, object] = {
        "format": FORMAT,
        "device": "cuda" if profile.gpu else "cpu",
        "name": profile.name,
    }
    if gpu := profile.gpu:
        facts = dict(zip(_GPU_KEYS, (list(gpu.capability), *gpu[1:-1]), strict=True))
        top["gpu"] = facts if gpu.has_virtual_memory else facts | {"virtual_memory": False}
    choices, size = [], 0
    for record in profile.records.values():
        bare = [Partition(partition.choices) for partition in record.partitions]
        choices.append(replace(record, partitions=bare, groups={}).serialized())
        if (size := size + len(choices[-1])) > _ROOM_FOR_CHOICES:
            choices.pop()
            warnings.warn(
                f"The profile holds {len(choices)} of the store's {len(profile.records)} size "
                "classes, those that were used last. Copy the store to audit with them all.",
                RuntimeWarning,
                stacklevel=2,
            )
            break
    top |= {"versions": list(profile.versions), "choices": choices}
    return yaml.safe_dump(top, sort_keys=False, width=strict_yaml.MAX_BYTES)


def _gpu(section: Section) -> Gpu:
    section.check_keys((*_GPU_KEYS, "virtual_memory"), required=_GPU_KEYS)
    with section.blamed("capability"):
        given = section["capability"]
        if not isinstance(given, list) or len(given) != 2:
            raise InputError(f"capability must be [major, minor], such as [9, 0], not {given!r}.")
        capability = checks.integer("major", given[0], 8), checks.integer("minor", given[1], 0)
    with section.blamed("memory"):
        memory = settings.parse_size("memory", section["memory"])
    with section.blamed("multiprocessors"):
        multiprocessors = checks.integer("multiprocessors", section["multiprocessors"])
    with section.blamed("shared_memory"):
        shared = settings.parse_size("shared_memory", section["shared_memory"])
    with section.blamed("virtual_memory"):
        has_virtual_memory = checks.boolean("virtual_memory", section.get("virtual_memory", True))
    try:
        described = json.dumps({**json.loads(section["cudnn"])})
    except records.MALFORMED:
        raise _damaged(section, "cudnn") from None
    return Gpu(capability, memory, multiprocessors, shared, described, has_virtual_memory)


def _texts(section: Section, key: str) -> list[str]:
    given = section.get(key) or []
    if not isinstance(given, list) or not all(isinstance(each, str) for each in given):
        raise _damaged(section, key)
    return given


def _records(section: Section) -> dict[str, TuningRecord]:
    texts = _texts(section, "choices")
    try:
        return {record.digest: record for record in map(TuningRecord.parse, texts)}
    except records.MALFORMED:
        raise _damaged(section, "choices") from None


def _damaged(section: Section, key: str) -> InputError:
    message = f"{key} is not as dnnwrap doctor --save-profile writes it. Save the profile again."
    return section.error(message, key)
