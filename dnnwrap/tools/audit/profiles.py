"""The profile that an audit is made for: one from a file, or that of a device here."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dnnwrap.backends import devices, extras
from dnnwrap.backends.cpu import target as cpu
from dnnwrap.backends.profiles import Profile
from dnnwrap.backends.target import Target
from dnnwrap.base import files
from dnnwrap.base import settings as settings_files
from dnnwrap.base.errors import DeviceError, InputError
from dnnwrap.base.settings import Settings
from dnnwrap.io import profile_file
from dnnwrap.tuning import records
from dnnwrap.tuning.records import TuningRecord
from dnnwrap.tuning.store import Store

PathLike = str | os.PathLike[str]

_USUAL_GPU = "h100"


def save_profile(
    path: PathLike,
    *,
    device: object = None,
    config: PathLike | None = None,
    cache_dir: PathLike | None = None,
) -> None:
    """Describe this machine's GPU, with the store's choices for it, for an audit elsewhere."""
    target = settings_files.parse_path("a profile's file", path)
    settings = settings_of(None, config, {"device": device, "cache_dir": cache_dir})
    known = records.read_all(Store(settings.cache_folder()))
    try:
        profile = cpu.describe(known) if settings.device == "cpu" else _gpu_here(settings, known)
    except devices.NoGpuError as error:
        raise DeviceError(
            f"a profile is saved on the machine with the GPU, but {error} For the CPU's profile, "
            "set the device to cpu."
        ) from None
    try:
        files.write_whole(target, profile_file.text_of(profile).encode())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from None


def settings_of(
    base: Settings | None, config: PathLike | None, overrides: Mapping[str, Any]
) -> Settings:
    """Without a runtime, which would open its device."""
    if config is not None:
        return Settings.parse(settings_files.merged(config, overrides))
    given = {name: value for name, value in overrides.items() if value is not None}
    return Settings.parse((vars(base) if base else {}) | given)


def open_target(
    owner: ExitStack, source: PathLike | None, settings: Settings, is_in_use: bool
) -> tuple[Profile, Target, list[str]]:
    """With notes for the report. `is_in_use` says that the store is a runtime's, and no copy."""
    profile, notes = _default(settings) if source is None else (profile_file.read(source), [])
    usable = ["cudnn", "kernels"] if profile.gpu else ["numpy"]
    if not set(usable) & set(settings.providers):
        raise InputError(
            f"providers={list(settings.providers)} cannot run on {profile.name or 'the CPU'}. "
            f"Allow {' or '.join(usable)}, or choose another profile."
        )
    store = Store(settings.cache_folder())
    known = records.read_all(store)
    if known and not store.is_private():
        known = {} if is_in_use else known
        notes.append(
            f"Other users can write to {store.folder}, so a runtime would not use it where it is."
        )
    for digest, saved in profile.records.items():  # a store here may have other winners
        own = known.get(digest, saved)
        known[digest] = replace(saved, workspaces=own.workspaces | saved.workspaces)
    if not profile.gpu:
        return profile, cpu.target_of(profile, known), notes
    from dnnwrap.backends.cuda import target as cuda

    target, more = cuda.target_of(owner, profile, known, settings)
    return profile, target, notes + more


def _default(settings: Settings) -> tuple[Profile, list[str]]:
    if settings.device == "cpu" or settings.providers == ("numpy",):
        return profile_file.read("cpu"), []
    try:
        return _gpu_here(settings, {}), []
    except DeviceError as error:
        why = "There is no GPU here." if isinstance(error, devices.NoGpuError) else str(error)
        note = f"The profile is {_USUAL_GPU}, since none was named. {why[0].upper()}{why[1:]}"
        return profile_file.read(_USUAL_GPU), [note]


def _gpu_here(settings: Settings, known: Mapping[str, TuningRecord]) -> Profile:
    extras.check_cuda_extra(devices.driver_version())
    from dnnwrap.backends.cuda import target as cuda

    return cuda.describe(int(settings.device.partition(":")[2] or 0), known)
