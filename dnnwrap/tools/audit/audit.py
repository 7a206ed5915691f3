"""dnnwrap.audit"""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dnnwrap import runtime as runtimes
from dnnwrap.backends.profiles import Profile
from dnnwrap.backends.target import Target
from dnnwrap.base import checks, dtypes
from dnnwrap.base.errors import InputError, LimitError
from dnnwrap.base.samples import default_length
from dnnwrap.base.settings import Settings, format_size, parse_size
from dnnwrap.importers import loading
from dnnwrap.nn.model import Model
from dnnwrap.nn.stream import checked_capacity
from dnnwrap.runtime import Runtime, Size
from dnnwrap.tools.audit import profiles, ranges, steps
from dnnwrap.tools.audit.calls import Caller, callers_of
from dnnwrap.tools.audit.estimator import MemoryEstimator
from dnnwrap.tools.audit.ranges import Sizes
from dnnwrap.tools.audit.report import Audit, Row
from dnnwrap.tools.audit.survey import Span, Survey

PathLike = str | os.PathLike[str]

_MOST_BATCHES = _MOST_IMAGE_SIZES = 4096
_LEFT_OUT = {
    True: "Left out: the CUDA context, the libraries' own memory and loaded kernels, the rounding "
    "of allocations to pages of 2 MiB, what a framework's allocator keeps, and a workspace held "
    "for a moment while a plan that cuDNN compiles is checked.",
    False: "Left out: Python and its libraries, NumPy's temporaries, and more copies of weights.",
}


def audit(
    model: Model | PathLike,
    batch: Sizes = 1,
    length: Sizes | None = None,
    dtype: object = None,
    profile: PathLike | None = None,
    runtime: Runtime | None = None,
    *,
    width: int | None = None,
    sample_rate: int | None = None,
    streams: int | None = None,
    params: Mapping[str, Any] | None = None,
    trust_source: bool = False,
    budget: Size | None = None,
    fit: Size | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Audit:
    """The memory that a model takes at each size, with no weights and no GPU. See docs/audit.md.

    A list gives sizes, and a tuple of two a range. The settings are those of `runtime` or of the
    file `config`, but for any that are given as keywords.
    """
    sample_rate = None if sample_rate is None else checks.integer("sample_rate", sample_rate)
    models = _models(model, dtype, params, trust_source)
    usual = models[0].interface.source.height or default_length(1000, sample_rate)
    batches = ranges.parse("batch", batch)
    lengths = ranges.parse("length", usual if length is None else length)
    budget_bytes = None if budget is None else parse_size("budget", budget)
    fit_bytes = None if fit is None else parse_size("fit", fit)
    if sample_rate is not None:
        models = [each.from_audio(sample_rate) for each in models]
    _check_sizes(models[0], batches, lengths, width)
    chunk = lengths[-1][-1]
    if streams is not None:
        streams = checked_capacity("streams", streams)
        models[0].streams().check_can_stream()
        # A chunk may be shorter than any whole input, of which the rows are.
        least = models[0].streams().packed.shortest
        lengths = [range(max(each.start, least), max(each.stop, least + 1)) for each in lengths]
    if runtime is not None and config is not None:
        raise InputError("give runtime or config, not both: a runtime has its own settings.")
    base = models[0].runtime if runtime is None else runtimes.choose(runtime)
    chosen = profiles.settings_of(base.settings, config, settings)

    with ExitStack() as owner:
        is_in_use = runtime is not None or isinstance(model, Model)
        is_in_use &= chosen.cache_folder() == base.settings.cache_folder()
        device, target, notes = profiles.open_target(owner, profile, chosen, is_in_use)
        if device.gpu and not device.gpu.has_virtual_memory:
            chosen = replace(chosen, arena_size=chosen.arena_limit)
            notes.append("The GPU has no virtual memory management, so its arena is arena_limit.")
        plans = MemoryEstimator(target, chosen)
        callers = [caller for each in models for caller in callers_of(plans, each, width)]
        for end in (lengths[0][0], lengths[-1][-1]):
            callers[0].array_bytes(batches[-1][-1], end)  # which refuses a bad size at once
        survey = Survey(plans, callers, chosen.arena_size)
        spans = [span for each in batches for size in each for span in survey.spans(size, lengths)]
        known = [caller for caller in callers if _is_known(plans, caller, spans)]
        if 0 < len(known) < len(callers):
            survey = Survey(plans, known, chosen.arena_size)
            ways = "; and ".join(caller.description for caller in known)
            notes.append(f"The choices are those of the model {ways}. Another form is tuned anew.")
        surveyed = survey.rows(spans)
        rows = [each.row for each in surveyed]
        worst, (largest, *_), expected = max(surveyed, key=lambda each: each.row.total_bytes)
        fits = []
        if fit_bytes is not None:
            ends = {span.length for span in survey.spans(1, lengths)} | {r[0] for r in lengths}
            fits = [survey.fit(each, fit_bytes) for each in sorted(ends)]
        pooled = None if streams is None else survey.pool(streams, chunk)
        return Audit(
            models[0].name,
            models[0].dtype.name,
            device.name or "cpu",
            list(target.versions),
            rows,
            worst,
            steps.steps_of(largest, plans),
            steps.blocks_of(largest),
            *survey.of_a_process(rows, pooled),
            budget_bytes,
            None if budget_bytes is None else survey.first_over(surveyed, pooled, budget_bytes),
            fits,
            notes + _notes(device, target, chosen, rows, worst),
            steps.steps_of(expected),
            steps.blocks_of(expected),
            pooled.pool if pooled else None,
        )


def _models(
    model: Model | PathLike, dtype: object, params: Mapping[str, Any] | None, trust_source: bool
) -> list[Model]:
    if not isinstance(model, Model):
        return loading.stand_ins(model, dtype, params, trust_source)
    if params or (dtype is not None and dtypes.parse(dtype) != model.dtype):
        raise InputError(
            f"{model.name} is already loaded in {model.dtype}, so dtype and params cannot change "
            "it. Give its name or its file instead."
        )
    return [model]


def _check_sizes(
    model: Model, batches: Sequence[range], lengths: Sequence[range], width: int | None
) -> None:
    count = sum(map(len, batches))
    if count > _MOST_BATCHES:
        raise LimitError(f"there are {count} batch sizes, over the limit of {_MOST_BATCHES}.")
    if model.interface.has_time:
        if width is not None:
            raise InputError(f"{model.name} takes no width: only a model of images does.")
        return
    if width is not None:
        checks.integer("width", width)
    if (count := count * sum(map(len, lengths))) > _MOST_IMAGE_SIZES:
        raise LimitError(
            f"{model.name} has a plan for each size of image, and there are {count} sizes, over "
            f"the limit of {_MOST_IMAGE_SIZES}. List those that you use."
        )


def _is_known(plans: MemoryEstimator, caller: Caller, spans: Sequence[Span]) -> bool:
    """Whether a store or a profile holds choices that this caller made."""
    if not plans.has_records:
        return False
    if packed := caller.packed:
        programs = (each.program for each in (packed, *packed.window_programs))
        abstract_plans = (plan for program in programs for plan in plans.of_buckets(program))
    else:
        abstract_plans = (
            plan for span in spans for plan in caller.call(span.batch, span.length).abstract_plans
        )
    return any(map(plans.record, abstract_plans))


def _notes(
    profile: Profile, target: Target, settings: Settings, rows: Sequence[Row], worst: Row
) -> list[str]:
    notes, name = [], target.identity[0]
    if target.versions:
        notes.append(f"The figures are for {' and '.join(target.versions)}. Other versions differ.")
    if any(row.exact for row in rows):
        notes.append("Exact figures hold with the store that the choices came from.")
    if any(row.tuning_bytes for row in rows):
        others = {each.identity[0] for each in target.records.values() if each.identity}
        held = f" It holds choices only for {', '.join(sorted(others))}." if others else ""
        notes.append(
            f"Sizes whose choices are not in the store at {settings.cache_folder()} have upper "
            f"bounds, and need memory for tuning.{held * (name not in others)} Run dnnwrap tune on "
            "the device with the same dtype and settings, then audit with its cache_dir or with a "
            "profile saved there. If a search filled the store there, audit with tune=search."
        )
    if profile.gpu and worst.total_bytes > profile.gpu.memory:
        notes.append(f"The worst size is over the GPU's {format_size(profile.gpu.memory)}.")
    return [*notes, _LEFT_OUT[bool(profile.gpu)]]
