"""The CPU as a profile, and a profile of one as the target of an audit."""

from collections.abc import Mapping

from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.backends.profiles import Profile
from dnnwrap.backends.target import Target
from dnnwrap.tuning.records import TuningRecord


def describe(records: Mapping[str, TuningRecord]) -> Profile:
    """With those of the tuning records that hold for it."""
    identity = CpuBackend().identity
    own = {digest: each for digest, each in records.items() if each.identity == identity}
    return Profile(identity[0], None, identity[1:], own)


def target_of(profile: Profile, records: Mapping[str, TuningRecord]) -> Target:
    backend = CpuBackend()
    name, *versions = backend.identity
    identity = (profile.name or name, *(profile.versions or versions))
    return Target(identity, identity[1:], backend.providers, backend.trial_limit, False, records)
