"""The activations that a model file defines in C++."""

from collections.abc import Mapping, Sequence

from dnnwrap.backends.user_code import declaration
from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import parameters
from dnnwrap.importers.yaml.parameters import Params
from dnnwrap.nn import geometry
from dnnwrap.nn.elementwise import Elementwise

# A file's own activation hides any built-in one that format 1 did not begin with.
_RESERVED = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "swish", "identity", "none")


def defined(files: Sequence[Section], params: Params, is_trusted: bool) -> dict[str, Elementwise]:
    """By name. The first file's take the place of those that it extends."""
    found = {}
    for file in reversed(files):
        by_name = file.section("activations")
        if by_name and not is_trusted:
            raise file.error(
                "its activations are C++, which would run with your rights. If you trust the "
                "file, pass trust_source=True, or --trust-source.",
                "activations",
            )
        for name in by_name:
            if name.lower() in _RESERVED:
                raise by_name.error(f"{name!r} is built in. Choose another name.", name)
            section = by_name.section(name)
            section.check_keys(("source", "scalars"), required=["source"])
            scalars = parameters.filled(section.section("scalars"), params)
            with section.blamed("source"):
                found[name] = Elementwise(declaration.parse(section["source"], 1, scalars))
                geometry.parse_activation(found[name])
    return found


def resolved(activation: object, own: Mapping[str, Elementwise]) -> object:
    if isinstance(activation, Section):
        raise InputError("activation must be a name. Define your own under the key activations.")
    if not own or not isinstance(activation, str):
        return activation
    if activation not in own:
        activation = checks.choice("activation", activation, (*own, *geometry.ACTIVATION_NAMES))
    return own.get(activation, activation)
