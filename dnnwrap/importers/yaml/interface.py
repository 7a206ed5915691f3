"""A model file's input and outputs."""

from collections.abc import Iterator
from dataclasses import replace

from dnnwrap.base import checks
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import limits
from dnnwrap.importers.yaml.blocks import as_key
from dnnwrap.importers.yaml.layer_types import Frame
from dnnwrap.ir.window import LengthRule
from dnnwrap.lowering.io_spec import IOSpec

# An item's axes, and the graph's name for each.
_INPUTS: dict[tuple[str, ...], str] = {
    ("time", "freq"): "HW",
    ("freq", "time"): "WH",
    ("channels", "time", "freq"): "CHW",
    ("channels", "freq", "time"): "CWH",
    ("channels", "time"): "CH",
    ("time", "channels"): "HC",
    ("time",): "H",
    ("channels", "height", "width"): "CHW",
    ("height", "width", "channels"): "HWC",
}
_MOST_OUTPUTS, _MOST_RATE = 64, 768_000


def source(section: Section) -> IOSpec:
    section.check_keys(
        ("axes", "freq", "channels", "height", "width", "kernel_axes"), required=["axes"]
    )
    axes = section["axes"]
    names = _names(axes)
    if names not in _INPUTS:
        choices = ", ".join(f"[{', '.join(each)}]" for each in _INPUTS)
        raise section.error(f"axes must be one of {choices}, not {checks.shown(axes)}.", "axes")
    sized = [name for name in names if name in ("freq", "channels")]
    optional = [name for name in names if name in ("height", "width") and name in section]
    section.check_keys(
        ("axes", *sized, *optional, *["kernel_axes"] * ("freq" in names)), sized[-1:]
    )
    sizes = {}
    for name in (*sized, *optional):
        with section.blamed(name):
            sizes[name] = checks.integer(name, section.get(name, 1))
            limits.check_frame(sizes[name], None)
    if "freq" in sizes and sizes.get("channels", 1) != 1:
        message = f"an input with a freq axis has one channel, not {sizes['channels']}."
        raise section.error(message, "channels")
    axes = "N" + _INPUTS[names]
    spec = IOSpec("input", axes, ("batch", *names), sizes.get("channels"), sizes.get("freq"))
    return replace(spec, height=sizes.get("height"), width=sizes.get("width"))


def is_freq_first(section: Section) -> bool:
    axes = section.get("kernel_axes", ["time", "freq"])
    if _names(axes) not in (("time", "freq"), ("freq", "time")):
        message = f"kernel_axes must be [time, freq] or [freq, time], not {checks.shown(axes)}."
        raise section.error(message, "kernel_axes")
    return _names(axes)[0] == "freq"


def _names(axes: object) -> tuple[str, ...]:
    return tuple(str(axis).lower() for axis in axes) if isinstance(axes, list) else ()


def outputs(file: Section) -> Iterator[tuple[str, Section]]:
    """The names in the key `outputs`, each with its options."""
    given = file["outputs"]
    if not isinstance(given, list | Section) or not 0 < len(given) <= _MOST_OUTPUTS:
        message = f"outputs must be 1 to {_MOST_OUTPUTS} tensors' names, not {checks.shown(given)}."
        raise file.error(message, "outputs")
    with file.blamed("outputs"):
        names = [checks.text("an output's name", as_key(name)) for name in given]
    if len(set(names)) < len(names):
        raise file.error("outputs names a tensor twice.", "outputs")
    for name in names:
        yield name, given[name] if isinstance(given, Section) else Section(file.path, file.line)


def result(name: str, options: Section, frame: Frame, source: IOSpec) -> IOSpec:
    options.check_keys(("axes", "sample_rate"))
    rate = None
    if "sample_rate" in options:
        with options.blamed("sample_rate"):
            rate = checks.integer("sample_rate", options["sample_rate"])
        if rate > _MOST_RATE or not (frame.type.columns == 1 and frame.type.is_ragged):
            message = f"audio has time and channels alone, at up to {_MOST_RATE} samples a second."
            raise options.error(message, "sample_rate")
    along, across = axis_names(source)
    if "axes" in options:
        axes = _result_axes(options, frame, source)
        return IOSpec(name, axes, ("batch", *_names(options["axes"])), sample_rate=rate)
    if frame.type.is_per_item:
        return IOSpec(name, "NC", ("batch", "features"))
    if rate and frame.channels == 1:
        return IOSpec(name, "NH", ("batch", "time"), sample_rate=rate)
    if frame.is_flat or rate:
        return IOSpec(name, "NHC", ("batch", "time", "features"), sample_rate=rate)
    return IOSpec(name, "NCHW", ("batch", "channels", along, across))


def axis_names(source: IOSpec) -> tuple[str, str]:
    """Of the rows and the columns."""
    return ("time", "freq") if "time" in source.axis_names else ("height", "width")


def _result_axes(options: Section, frame: Frame, source: IOSpec) -> str:
    along, across = axis_names(source)
    letters, given = {along: "H", across: "W", "channels": "C", "features": "C"}, options["axes"]
    axes = "".join(letters.get(name, "?") for name in _names(given))
    if not isinstance(given, list) or "?" in axes or len(set(axes)) < len(axes):
        raise options.error(
            f"axes must be a list of {along}, {across} and channels (or features), each at most "
            f"once and without the batch, not {checks.shown(given)}.",
            "axes",
        )
    fixed = {along: source.height, across: source.width}
    for name, size in zip(letters, frame.type[2:], strict=False):
        if isinstance(size, LengthRule) and (own := fixed.get(name)):
            size = size(own)
        if size != 1 and letters[name] not in axes:
            found = size if isinstance(size, int) else "the input's to decide"
            message = f"axes leaves out {name}, whose size is {found} and not 1. Add it."
            raise options.error(message, "axes")
    return "N" + axes
