"""A model file's named parameters, and what `$name` stands for in a value."""

import ast
import json
import math
import numbers
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.nn.layers import formula

Params = Mapping[str, Any]

MAX_CHARACTERS = 256  # of a value that holds parameters, before and after they are filled in
MAX_ITEMS = 64  # in a list
_MOST_BITS = 64  # of a power

_NAME = r"[^\W\d]\w*"
_REFERENCE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})\}})")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def declared(section: Section, reserved: Collection[str] = ()) -> Section:
    params = section.section("params")
    for name in params:
        if not re.fullmatch(_NAME, name) or name in reserved:
            rule = f"and not {' or '.join(reserved)}" if reserved else "such as kernel_size"
            raise params.error(f"a parameter's name must be one word {rule}, not {name!r}.", name)
    return params


def overridden(params: Params, given: object) -> Params:
    if not isinstance(given, Mapping):
        raise InputError(f"params must be a mapping such as {{'width': 512}}, not {given!r}.")
    for name in given:
        _value_of(name, params)
    return {**params, **given}


def filled(
    section: Section, params: Params, untouched: Collection[str] = (), names: Collection[str] = ()
) -> Section:
    """A copy. A parameter's own value is never searched for further parameters.

    Like `name`, the keys in `names` hold text, or a list of it, and no formulas.
    """
    copy = Section(section.path, section.line)
    copy.lines = section.lines
    for key, value in section.items():
        with section.blamed(key):
            if key in untouched:
                copy[key] = value
            elif key == "name" and isinstance(value, str):
                copy[key] = _interpolated(value, params)
            elif key == "formula" and key in names:
                copy[key] = _formula(value, params)
            elif key in names:
                _count_items(value, MAX_ITEMS)
                texts = value if isinstance(value, list) else [value]
                texts = [_interpolated(t, params) if isinstance(t, str) else t for t in texts]
                copy[key] = texts if isinstance(value, list) else texts[0]
            else:
                copy[key] = _filled(value, params)
                _count_items(copy[key], MAX_ITEMS)
    return copy


def referred_to(value: object, params: Params) -> str | None:
    """The parameter's name, where the value is just `$name`."""
    whole = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    if not whole:
        return None
    _value_of(name := whole[1] or whole[2], params)
    return name


def _filled(value: Any, params: Params) -> Any:
    if isinstance(value, list):
        return [_filled(item, params) for item in value]
    if not isinstance(value, str) or "$" not in value:
        return value
    if name := referred_to(value, params):
        return params[name]
    try:
        formula = _interpolated(value, params, integers_only=True)
        return _computed(ast.parse(formula.strip(), mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, ValueError, ZeroDivisionError, IndexError):
        raise InputError(
            f"cannot compute {value!r}. Use integers, parameters, + - * // ** and parentheses; and "
            "on a list, len, product or an index within it."
        ) from None


def _formula(value: Any, params: Params) -> Any:
    """A formula layer's, in which a parameter is any number, or a formula itself."""

    def spelled(match: re.Match[str]) -> str:
        found = _value_of(name := match[1] or match[2], params)
        if not isinstance(found, str):
            found = checks.number(f"the parameter {name!r}", found)
        elif len(found) > formula.MAX_CHARACTERS:
            raise InputError(f"the parameter {name!r} is too long for a formula. Shorten it.")
        return found if match[0] == value and isinstance(found, str) else f"({found})"

    is_short = isinstance(value, str) and len(value) <= formula.MAX_CHARACTERS
    return _REFERENCE.sub(spelled, value) if is_short else value  # the layer refuses any other


def _interpolated(text: str, params: Params, integers_only: bool = False) -> str:
    def spelled(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        value = _value_of(name, params)
        if integers_only and isinstance(value, list | tuple):
            _count_items(value, MAX_ITEMS)
            return json.dumps(value, default=lambda each: int(each) if _is_integer(each) else None)
        if not _is_integer(value) and (integers_only or not isinstance(value, str)):
            wanted = "an integer" if integers_only else "an integer or text"
            raise InputError(
                f"in {text!r}, the parameter {name!r} must be {wanted}, not {checks.shown(value)}."
            )
        return str(value)

    result = _REFERENCE.sub(spelled, text) if len(text) <= MAX_CHARACTERS else text
    if len(result) > MAX_CHARACTERS:
        raise InputError(
            f"{checks.shown(result)} is longer than {MAX_CHARACTERS} characters, the limit. "
            "Shorten it."
        )
    return result


def _computed(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_computed(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_computed(left), _computed(right))
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            base, exponent = _computed(left), _computed(right)
            if 0 <= exponent * max(base.bit_length(), 1) <= _MOST_BITS:
                return base**exponent
        case ast.Subscript():
            return _computed(_item(node))
        case ast.Call(func=ast.Name(id="len"), args=[items], keywords=[]):
            return len(_items(items))
        case ast.Call(func=ast.Name(id="product"), args=[items], keywords=[]):
            return math.prod(map(_computed, _items(items)))
    raise ValueError


def _item(node: ast.Subscript) -> ast.expr:
    return _items(node.value)[_computed(node.slice)]


def _items(node: ast.expr) -> list[ast.expr]:
    node = _item(node) if isinstance(node, ast.Subscript) else node
    if not isinstance(node, ast.List):
        raise ValueError
    return node.elts


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _value_of(name: object, params: Params) -> Any:
    if not isinstance(name, str) or name not in params:
        raise InputError(f"unknown parameter {name!r}. {checks.suggestion(name, params)}")
    return params[name]


def _count_items(value: Any, allowed: int) -> int:
    """How many more are allowed. Nested blocks could otherwise double a list at each level."""
    for item in value if isinstance(value, list | tuple) else ():
        if allowed == 0:
            raise InputError(f"a list has more than {MAX_ITEMS} items, the limit. Shorten it.")
        allowed = _count_items(item, allowed - 1)
    return allowed
