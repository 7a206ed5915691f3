"""A model file's layers, with its repeats and its own blocks written out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from dnnwrap.base import checks
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import parameters
from dnnwrap.importers.yaml.parameters import Params

MAX_LAYERS = 1000
MAX_DEPTH = 16
MAX_CHARACTERS = 1 << 20  # of the layers, written out
BRANCHES = ("layers", "shortcut", "projection")

WIRING_KEYS = ("input", "output")  # of any layer or block, which name tensors

# Each type's keys that hold layers.
_NESTED = {"residual": BRANCHES, "sequential": ("layers",)}
_NESTED |= dict.fromkeys(("add", "average", "multiply", "concat"), ("branches",))
# Those that hold layers, and those that hold text.
_NEWER_KEYS = ("branches",), (*WIRING_KEYS, "inputs", "outputs", "logits", "formula")
_REPEAT_KEYS = ("repeat", "start")
_USE_KEYS = ("type", "name", *_REPEAT_KEYS)


class Described(NamedTuple):
    """One layer, or one use of a block. Its section has no parameter left in it."""

    section: Section
    name: str | None  # with those of the blocks around it
    branches: Mapping[str, list["Described"]]
    is_block: bool = False  # its one branch is its `layers`


def leaves(layers: Sequence[Described]) -> Iterator[Described]:
    """With each block's own in its place."""
    for each in layers:
        yield from leaves(each.branches["layers"]) if each.is_block else [each]


def written_out(file: Section, blocks: Mapping[str, Section], params: Params) -> list[Described]:
    for block in blocks.values():
        block.check_keys(("params", "layers"), required=["layers"])
    layers = list(_Writer(blocks, params).layers(file, "layers", params, "", depth=0))
    if not any(leaves(layers)):
        raise file.error("a model needs at least one layer.", "layers")
    return layers


class _Writer:
    def __init__(self, blocks: Mapping[str, Section], params: Params) -> None:
        self._blocks = blocks
        self._file_params = params
        self._count = self._characters = 0

    def layers(
        self, parent: Section, key: str, params: Params, prefix: str, depth: int
    ) -> Iterator[Described]:
        if not isinstance(parent[key], list):
            raise parent.error(f"{key} must be a list of layers.", key)
        if depth > MAX_DEPTH:
            message = f"blocks are nested over {MAX_DEPTH} deep, the limit. Does one use itself?"
            raise parent.error(message, key)
        for section in parent[key]:
            if not isinstance(section, Section):
                given = checks.shown(section)
                message = f"a layer must be a mapping such as {{type: flatten}}, not {given}."
                raise parent.error(message, key)
            for scope in self._scopes(section, params):
                yield self._layer(section, scope, prefix, depth)

    def _scopes(self, section: Section, params: Params) -> list[Params]:
        """The parameters of each repeat."""
        if "start" in section and "repeat" not in section:
            raise section.error("start needs a repeat beside it.", "start")
        given = parameters.filled(section, params, set(section) - set(_REPEAT_KEYS))
        with section.blamed("repeat"):
            count = checks.integer("repeat", given.get("repeat", 1), least=0)
            start = checks.integer("start", given.get("start", 0), least=0)
        self._count += max(count, 1)
        if self._count > MAX_LAYERS:
            raise section.error(
                f"the model has over {MAX_LAYERS} layers and blocks, the limit: {self._count} by "
                "here. Lower a repeat, or split the model."
            )
        if "repeat" not in section:
            return [params]
        return [{**params, "index": index} for index in range(start, start + count)]

    def _layer(self, raw: Section, params: Params, prefix: str, depth: int) -> Described:
        kind = parameters.filled(raw, params, set(raw) - {"type"}).get("type")
        block = self._blocks.get(kind) if isinstance(kind, str) else None
        declared = parameters.declared(block, reserved=(*_USE_KEYS, *BRANCHES)) if block else None
        # A block's parameter hides a key that format 1 did not begin with.
        nested, names = ([k for k in keys if k not in (declared or ())] for keys in _NEWER_KEYS)
        section = self._filled(raw, params, (*BRANCHES, *nested, *_REPEAT_KEYS), names)
        for key in _REPEAT_KEYS:
            section.pop(key, None)
        name = None
        if "name" in section:
            with section.blamed("name"):
                name = prefix + checks.text("name", as_key(section["name"]))
            prefix = f"{name}."
        if block is None or declared is None:
            branches = {
                key: list(self.layers(section, key, params, prefix, depth + 1))
                for key in _NESTED.get(str(kind).lower(), ())
                if key in section
            }
            return Described(section, name, branches)
        section.check_keys((*_USE_KEYS, *declared, *WIRING_KEYS))
        given = {key: section.pop(key) for key in list(section) if key in declared}
        scope = {**self._file_params, **self._filled(declared, self._file_params), **given}
        layers = list(self.layers(block, "layers", scope, prefix, depth + 1))
        return Described(section, name, {"layers": layers}, is_block=True)

    def _filled(
        self,
        raw: Section,
        params: Params,
        untouched: Collection[str] = (),
        names: Collection[str] = (),
    ) -> Section:
        """Repeats would otherwise have a long list of formulas computed a thousand times."""
        self._characters += len(str([item for item in raw.items() if item[0] not in untouched]))
        if self._characters > MAX_CHARACTERS:
            raise raw.error(
                f"written out, the layers take over {MAX_CHARACTERS} characters, the limit. "
                "Lower a repeat, or use fewer parameters."
            )
        return parameters.filled(raw, params, untouched, names)


def as_key(name: object) -> object:
    """An nn.Sequential's keys are numbers, which YAML does not read as text."""
    return str(name) if type(name) is int else name
