"""Models, layers, functions and runtimes as pickles of plain values.

Every pickle is a call of `rebuild`. Users store them, so that function's name and module, the kinds
and their fields are a stored format: see docs/formats.md before changing any of them.
"""

import copyreg
import hashlib
import inspect
import json
import numbers
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from dnnwrap import runtime as runtimes
from dnnwrap.backends.user_code import declaration
from dnnwrap.base import dtypes, settings
from dnnwrap.base.errors import InputError
from dnnwrap.base.settings import Settings
from dnnwrap.io import features
from dnnwrap.ir.graph import Constant
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.audio import AudioInput
from dnnwrap.nn.elementwise import Elementwise
from dnnwrap.nn.interface import Interface
from dnnwrap.nn.layer import Layer, Weight
from dnnwrap.nn.layers import (
    activations,
    branches,
    containers,
    conv,
    conv_transpose,
    formula,
    frames,
    linear,
    norms,
    padding,
    pooling,
)
from dnnwrap.nn.model import Model, Origin
from dnnwrap.nn.module import Module
from dnnwrap.nn.stream import Stream, StreamPool
from dnnwrap.nn.topology import JoinNode, Keep, Part, Recall, ResidualNode, Topology
from dnnwrap.runtime import Runtime

FORMAT = 1

Fields = dict[str, Any]

_FIRST_INPUTS = (
    *(("time", "freq"), ("channels", "time"), ("time", "channels")),
    *(("time",), ("channels", "height", "width")),
)
_FIRST_RESULTS = ("NC", "NHC", "NCHW")

_LAYERS: dict[str, type[Layer]] = {
    name: each
    for module in (
        *(activations, branches, containers, conv, conv_transpose),
        *(formula, frames, linear, norms, padding, pooling),
    )
    for name, each in vars(module).items()
    if inspect.isclass(each) and issubclass(each, Layer) and each.__module__ == module.__name__
    if not (name.startswith("_") or inspect.isabstract(each))
}


def rebuild(version: int, kind: str, fields: Fields) -> Any:
    if version != FORMAT or kind not in (*_LAYERS, *_OTHERS):
        raise InputError(
            f"the pickle holds a {kind} in format {version}, from a later dnnwrap than this one, "
            f"which reads format {FORMAT}. Upgrade dnnwrap."
        )
    return _layer(_LAYERS[kind], fields) if kind in _LAYERS else _OTHERS[kind][2](fields)


def fingerprint(model: Model) -> str:
    """Equal for two models that compute the same from the same mono samples, at the same rate.

    Their names, origins and devices do not count. Corpus records hold it, so it never changes.
    """

    def spelled(value: object) -> object:
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        kind, fields = _described(value)
        if recipe := fields.get("features"):
            fields["features"] = {k: v for k, v in recipe.items() if k not in features.READING}
        return [kind, {k: v for k, v in fields.items() if k not in ("name", "origin", "runtime")}]

    text = json.dumps([model, model.runtime.settings.allow_tf32], default=spelled, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _described(value: Any) -> tuple[str, Fields]:
    # A kind of its own, since a reader that ignored its audio would give a wrong result.
    kind = "AudioModel" if isinstance(value, Model) and value._audio else type(value).__name__
    return kind, _layer_fields(value) if kind in _LAYERS else _OTHERS[kind][1](value)


def _layer_fields(layer: Layer) -> Fields:
    positional, keywords = layer._arguments
    given = inspect.signature(layer.__init__).bind(*positional, **keywords).arguments  # type: ignore[misc]
    arguments = {k: _plain(v) for k, v in given.items() if k not in ("device", "runtime")}
    for name in ("dtype", "accumulate"):
        if given.get(name) is not None:
            arguments[name] = layer.dtype.name if name == "dtype" else dtypes.name_of(given[name])
    weights = {key: _tensors(each) for key, each in layer._weights.items() if each.constant}
    fields = {"arguments": arguments, "weights": weights}
    return fields | {"runtime": layer.runtime} if isinstance(layer, Module) else fields


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str.__str__(value) if isinstance(value, str) else value


def _layer(kind: type[Layer], fields: Fields) -> Layer:
    arguments = dict(fields["arguments"])
    if arguments.get("dtype") is not None:
        arguments["dtype"] = dtypes.parse(arguments["dtype"])
    if "runtime" in fields:
        arguments["runtime"] = fields["runtime"]
    layer = kind(*arguments.pop("layers", ()), **arguments)
    for key, tensors in fields["weights"].items():
        weight = layer._weights[key]
        data, unrounded = tensors["data"], tensors.get("unrounded")
        precise = unrounded and _array(key, replace(weight, dtype=dtypes.FLOAT32), unrounded)
        weight.constant = Constant(_array(key, weight, data), precise)
    return layer


def _tensors(weight: Weight) -> dict[str, bytes]:
    """In the state dict's layout, since ours may change."""
    assert weight.constant
    arrays = {"data": weight.constant.data, "unrounded": weight.constant.unrounded}
    return {k: weight.as_given(Constant(v)).tobytes() for k, v in arrays.items() if v is not None}


def _array(key: str, weight: Weight, content: bytes) -> NDArray[Any]:
    return weight.repacked(key, np.frombuffer(content, weight.dtype).reshape(weight.shape)).data


def _model_fields(model: Model) -> Fields:
    audio, source = model._audio, model.origin.source
    interface = audio.of if audio else model.interface
    size = interface.source.height, interface.source.width
    is_public = source == "random" or source.startswith("hf:")  # and so not a path
    return {
        "name": model.name,
        "input": _spec_fields(interface.source),
        **({"image_size": size} if any(size) else {}),
        **_result_fields(interface, model._order),
        "features": interface.features and features.described(interface.features),
        "layers": dict(model._children),
        "order": _order_fields(model._order),
        "dtype": model.dtype.name,
        "runtime": model.runtime,
        "origin": (source if is_public else "a pickle", list(model.origin.left_out)),
        **({"audio": (audio.sample_rate, audio.is_features_only)} if audio else {}),
    }


def _model(fields: Fields) -> Model:
    recipe = fields["features"] and features.from_description(**fields["features"])
    given = fields.get("results") or [("output", fields["result"], None)]
    results = tuple(replace(IOSpec(name, *spec), sample_rate=rate) for name, spec, rate in given)
    height, width = fields.get("image_size", (None, None))
    source = replace(IOSpec("input", *fields["input"]), height=height, width=width)
    interface = Interface(source, results, recipe)
    return Model(
        fields["name"],
        interface,
        fields["layers"],
        _order(fields["order"]),
        dtypes.parse(fields["dtype"]),
        fields["runtime"],
        Origin(*fields["origin"]),
        AudioInput(interface, *fields["audio"]) if "audio" in fields else None,
    )


def _spec_fields(spec: IOSpec) -> tuple[Any, ...]:
    return spec.axes, spec.axis_names, spec.channels, spec.columns


def _result_fields(interface: Interface, order: Topology) -> Fields:
    """`result` is for the last layer's, in axes that every reader lays out rightly."""
    first, *others = results = interface.results
    is_last = first.name == "output" or Keep(first.name) in order[-1:]
    is_usual = interface.source.axis_names[1:] in _FIRST_INPUTS and first.axes in _FIRST_RESULTS
    if is_last and is_usual and not others and first.sample_rate is None:
        return {"result": _spec_fields(first)}
    return {"results": [(each.name, _spec_fields(each), each.sample_rate) for each in results]}


_WIRES: dict[str, Any] = {"keep": Keep, "recall": Recall, "join": JoinNode}


def _order_fields(order: Topology) -> list[Any]:
    def spelled(part: Part) -> Any:
        if isinstance(part, ResidualNode):
            return (
                part.name,
                _order_fields(part.body),
                _order_fields(part.shortcut),
                part.activation,
            )
        wires = (name for name, kind in _WIRES.items() if isinstance(part, kind))
        return part if isinstance(part, str) else {next(wires): tuple(part)}

    return list(map(spelled, order))


def _order(parts: list[Any]) -> Topology:
    def parsed(part: Any) -> Part:
        if isinstance(part, dict):
            [(kind, fields)] = part.items()
            return _WIRES[kind](*fields)
        if isinstance(part, str):
            return part
        return ResidualNode(part[0], _order(part[1]), _order(part[2]), part[3])

    return list(map(parsed, parts))


def _function_fields(elementwise: Elementwise) -> Fields:
    function = elementwise.function
    return {
        "source": function.source,
        "num_outputs": function.outputs,
        "scalars": [(each.name, each.value) for each in function.scalars],
        "runtime": elementwise._runtime,
    }


def _function(fields: Fields) -> Elementwise:
    parsed = declaration.parse(fields["source"], fields["num_outputs"], dict(fields["scalars"]))
    return Elementwise(parsed, fields["runtime"])


def _runtime_fields(runtime: Runtime) -> Fields:
    """Defaults are left out, so that a setting added later does not trouble an older reader."""
    default = Settings()
    return {
        name: str(value) if isinstance(value, Path) else value
        for name in settings.NAMES
        if (value := getattr(runtime.settings, name)) != getattr(default, name)
    }


def _runtime(fields: Fields) -> Runtime:
    return runtimes.shared_with(Settings.parse(fields))


_OTHERS: dict[str, tuple[type, Callable[[Any], Fields], Callable[[Fields], Any]]] = {
    "Model": (Model, _model_fields, _model),
    "AudioModel": (Model, _model_fields, _model),
    "Elementwise": (Elementwise, _function_fields, _function),
    "Runtime": (Runtime, _runtime_fields, _runtime),
}


def _reduce(value: object) -> tuple[Any, ...]:
    return rebuild, (FORMAT, *_described(value))


def _refuse(stream: Stream | StreamPool) -> NoReturn:
    raise InputError(
        "a stream cannot be pickled or copied, nor can a pool, since their frames lie on a device. "
        "Pickle the model, and open a stream from that."
    )


copyreg.pickle(Stream, _refuse)
copyreg.pickle(StreamPool, _refuse)
# From here and not by methods, since the classes lie below what it takes to rebuild them.
for _class in (*_LAYERS.values(), *(each[0] for each in _OTHERS.values())):
    copyreg.pickle(_class, _reduce)
