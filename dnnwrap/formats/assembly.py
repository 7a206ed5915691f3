"""The layers that a model file describes, each sized by what comes before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnwrap import checks
from dnnwrap.dtypes import DType
from dnnwrap.errors import InputError
from dnnwrap.formats.model_file import ModelFile
from dnnwrap.nn.conv import Conv1d, Conv2d
from dnnwrap.nn.frames import Flatten, Normalize, Positions
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.linear import Linear
from dnnwrap.nn.model import Interface
from dnnwrap.planning.program import Port
from dnnwrap.strict_yaml import Section

# An item's axes, and the graph's name for each.
_INPUTS: dict[tuple[str, ...], str] = {
    ("time", "freq"): "HW",
    ("channels", "time"): "CH",
    ("time", "channels"): "HC",
    ("time",): "H",
    ("channels", "height", "width"): "CHW",
}


class Assembly(NamedTuple):
    interface: Interface
    layers: dict[str, Layer]  # without weights
    optional: set[str]  # layers that are left out where a checkpoint lacks their weights


@dataclass
class _Frame:
    """What each layer receives, apart from its batch and its length."""

    dtype: DType
    channels: int
    columns: int | None  # None in an image, whose width is free
    is_flat: bool  # it has no second axis


def assemble(file: ModelFile, dtype: DType) -> Assembly:
    source = _source(file.input)
    is_flat = "W" not in source.axes
    frame = _Frame(dtype, source.channels or 1, 1 if is_flat else source.columns, is_flat)
    layers: dict[str, Layer] = {}
    optional = set()
    for index, section in enumerate(file.layers):
        kind, options = _options(section)
        with section.blamed("name"):
            name = checks.text("name", _as_key(options.pop("name", f"{kind} {index}")))
            if name in layers:
                raise InputError(f"two layers are named {name!r}. Give each its own name.")
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            if checks.boolean("optional", options.pop("optional", False)):
                optional.add(name)
            if kind == "positions" and section is not file.layers[-1]:
                raise InputError("positions must be the last layer.")
            layers[name] = _TYPES[kind].build(frame, **options)
    if len(optional) == len(layers):
        raise file.layers[0].error("a model needs a layer that is not optional.")

    if frame.is_flat:
        result = Port("result", "NHC", ("batch", "time", "features"))
    else:
        result = Port("result", "NCHW", ("batch", "channels", *source.axis_names[-2:]))
    if file.features and (len(source.axes) != 3):
        raise file.input.error(f"{file.features} features need time and one more axis.", "axes")
    return Assembly(Interface(source, result, file.features), layers, optional)


def _source(section: Section) -> Port:
    section.check_keys(("axes", "freq", "channels"), required=["axes"])
    axes = section["axes"]
    names = tuple(map(str, axes)) if isinstance(axes, list) else ()
    if names not in _INPUTS:
        choices = ", ".join(f"[{', '.join(each)}]" for each in _INPUTS)
        raise section.error(f"axes must be one of {choices}, not {axes!r}.", "axes")
    sized = [name for name in names if name in ("freq", "channels")]
    section.check_keys(("axes", *sized), required=sized)
    sizes = {}
    for name in sized:
        with section.blamed(name):
            sizes[name] = checks.integer(name, section[name])
    axes = "N" + _INPUTS[names]
    return Port("input", axes, ("batch", *names), sizes.get("channels"), sizes.get("freq"))


def _options(section: Section) -> tuple[str, dict[str, Any]]:
    if "type" not in section:
        known = {key: None for each in _TYPES.values() for key in (*each.required, *each.others)}
        section.check_keys(("type", *known), required=["type"])
    with section.blamed("type"):
        kind = checks.choice("layer type", section["type"], _TYPES)
    _, required, others = _TYPES[kind]
    section.check_keys(("type", *required, *others), required)
    return kind, {key: value for key, value in section.items() if key != "type"}


def _as_key(name: object) -> object:
    """An nn.Sequential's keys are numbers, which YAML does not read as text."""
    return str(name) if type(name) is int else name


def _conv2d(frame: _Frame, **options: Any) -> Layer:
    if frame.is_flat:
        raise InputError("conv2d needs a freq or width axis, and there is none here. Use conv1d.")
    layer = Conv2d(frame.channels, dtype=frame.dtype, **options)
    if frame.columns is not None:
        window = layer.op.columns
        if window.output_length(frame.columns) < 1:
            raise InputError(
                f"it receives {frame.columns} frequencies, but its kernel needs "
                f"{window.shortest_input()}. Raise the input's freq, or pad the layer."
            )
        frame.columns = window.output_length(frame.columns)
    frame.channels = layer.out_channels
    return layer


def _conv1d(frame: _Frame, **options: Any) -> Layer:
    _require_flat(frame, "conv1d")
    layer = Conv1d(frame.channels, dtype=frame.dtype, **options)
    frame.channels = layer.out_channels
    return layer


def _linear(frame: _Frame, **options: Any) -> Layer:
    _require_flat(frame, "linear")
    layer = Linear(frame.channels, dtype=frame.dtype, **options)
    frame.channels = layer.out_features
    return layer


def _flatten(frame: _Frame) -> Layer:
    if frame.is_flat or frame.columns is None:
        raise InputError("flatten needs a freq axis, and there is none here. Remove the layer.")
    layer = Flatten(frame.columns, frame.dtype)
    frame.channels, frame.columns, frame.is_flat = frame.channels * frame.columns, 1, True
    return layer


def _normalize(frame: _Frame) -> Layer:
    if frame.is_flat:
        return Normalize("C", frame.channels, frame.dtype)
    if frame.channels > 1 or frame.columns is None:
        raise InputError("normalize needs frames with one axis: frequencies or channels, not both.")
    return Normalize("W", frame.columns, frame.dtype)


def _positions(frame: _Frame, count: object) -> Layer:
    _require_flat(frame, "positions")
    return Positions(checks.integer("count", count), frame.channels, frame.dtype)


def _require_flat(frame: _Frame, kind: str) -> None:
    if not frame.is_flat:
        raise InputError(f"{kind} needs frames without a freq or width axis. Put a flatten first.")


class _Type(NamedTuple):
    build: Callable[..., Layer]  # moves the frame on to the layer's output
    required: tuple[str, ...]
    others: tuple[str, ...] = ()


_CONV_KEYS = (
    ("name", "out_channels", "kernel_size"),
    ("stride", "padding", "dilation", "groups", "bias", "activation"),
)
_TYPES = {
    "conv2d": _Type(_conv2d, *_CONV_KEYS),
    "conv1d": _Type(_conv1d, *_CONV_KEYS),
    "linear": _Type(_linear, ("name", "out_features"), ("bias", "activation")),
    "flatten": _Type(_flatten, (), ("name",)),
    "normalize": _Type(_normalize, ("name",), ("optional",)),
    "positions": _Type(_positions, ("name", "count")),
}
