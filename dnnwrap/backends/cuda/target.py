"""A GPU as a profile, and a profile of one as the target of an audit."""

import json
from collections.abc import Mapping
from contextlib import ExitStack

from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.compiler import Loader, nvrtc_version
from dnnwrap.backends.cuda.cudnn.deviceless import DevicelessCudnn, Helper
from dnnwrap.backends.cuda.kernels.provider import KernelProvider
from dnnwrap.backends.cuda.traits import TRIAL_LIMIT, Versions
from dnnwrap.backends.extras import check_cuda_extra
from dnnwrap.backends.profiles import Gpu, Profile
from dnnwrap.backends.target import Target
from dnnwrap.base.errors import DeviceError
from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Catalog
from dnnwrap.tuning.records import TuningRecord
from dnnwrap.tuning.store import Store


def describe(device: int, records: Mapping[str, TuningRecord]) -> Profile:
    """With those of the tuning records that hold for it. This makes no context on the device."""
    from dnnwrap.backends.cuda.cudnn import engines, library

    facts = driver.checked_facts(device)
    # Newer versions of cuDNN require this key, which older ones do not write.
    described = {"memoryBusWidth": driver.memory_bus_width(device)}
    described |= json.loads(engines.describe_device(device))
    versions = Versions(library.load().version, nvrtc_version())
    identities = [each.identity(facts.name) for each in (versions, versions._replace(cudnn=None))]
    own = {digest: each for digest, each in records.items() if each.identity in identities}
    gpu = Gpu(*facts[1:], json.dumps(described, sort_keys=True), driver.has_virtual_memory(device))
    return Profile(facts.name, gpu, identities[0][1:-1], own)


def target_of(
    owner: ExitStack, profile: Profile, records: Mapping[str, TuningRecord], settings: Settings
) -> tuple[Target, list[str]]:
    """With notes on what it assumes, and on what keeps it from knowing more."""
    name, gpu, notes = profile.name, profile.gpu, []
    assert name is not None and gpu is not None
    uses_cudnn, helper, installed = "cudnn" in settings.providers, None, None
    if uses_cudnn:
        try:
            check_cuda_extra(None)
            helper = Helper(owner, gpu.cudnn_description, settings)
            installed = helper.version()
        except DeviceError as error:
            helper = None
            notes.append(f"cuDNN cannot be asked, so workspace_limit stands in for it: {error}")

    if profile.versions:
        versions = Versions.within(profile.versions)
        versions = versions if uses_cudnn else versions._replace(cudnn=None)
    else:
        versions = _learned_with(name, records, uses_cudnn) or Versions(installed, "")
    if helper and versions.cudnn != installed:
        helper, source = None, "profile" if profile.versions else "tuning store"
        notes.append(
            f"The {source} is of cuDNN {versions.cudnn}, but {installed} is installed here. So "
            "workspace_limit stands in for cuDNN at sizes that were never planned there. Install "
            "that version for closer bounds."
        )

    loader = Loader(owner, "sm_{}{}".format(*gpu.capability), Store(settings.cache_folder()))
    catalogs: list[Catalog] = [KernelProvider(loader, driver.DeviceFacts(name, *gpu[:4]))]
    cudnn = DevicelessCudnn(owner, helper)
    catalogs += [cudnn] * uses_cudnn
    identity, named = versions.identity(name), (f"cuDNN {versions.cudnn}",) * bool(versions.cudnn)
    return Target(identity, named, catalogs, TRIAL_LIMIT, True, records, cudnn.precompile), notes


def _learned_with(
    gpu: str, records: Mapping[str, TuningRecord], uses_cudnn: bool
) -> Versions | None:
    """The versions that last ran these kernels on this GPU."""
    for identity in dict.fromkeys(record.identity for record in records.values()):
        versions = Versions.within(identity)
        if bool(versions.cudnn) == uses_cudnn and versions.identity(gpu) == identity:
            return versions
    return None
