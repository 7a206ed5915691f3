"""Finding the entry of a user's C++, and what its parameters are for."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.ir.function import Function, Scalar

MOST_TENSORS, MOST_SCALARS, MOST_CHARACTERS = 8, 64, 1 << 18
RESERVED = ("num_outputs", "runtime", "out", "dtype")

_EXAMPLE = "template <typename T> T name(T x) { return x; }"
_NOT_CODE = re.compile(
    r"""//(?:\\\n|[^\n])* | /\*.*?(?:\*/|(?P<unclosed>\Z)) | "(?:\\.|[^"\\\n])*"
    | (?<![0-9A-Fa-f])'(?:\\.|[^'\\\n])*' | ^[ \t]*\#(?:\\\n|/\*.*?\*/|[^\n])*""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_QUALIFIERS = re.compile(
    r"\b(?:inline|static|constexpr|const|typename|__device__|__host__|__forceinline__)\b"
)
_RESULT_AND_NAME = re.compile(
    r"(?P<result>(?:(?:unsigned|signed|long|short) )*[\w:]+(?: ?<.*>(?:::\w+)?)?)(?: |(?<=>))"
    r"(?P<name>[A-Za-z_]\w*)",
    re.ASCII,
)


class _Parameter(NamedTuple):
    name: str
    is_written: bool
    has_default: bool
    is_deduced: bool  # its type is a template parameter other than the first


def parse(source: object, num_outputs: object, scalars: Mapping[str, object]) -> Function:
    text = checks.text("the source", source).removeprefix("\ufeff").replace("\r\n", "\n")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"the source is longer than {MOST_CHARACTERS} characters, the limit.")
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError("the source holds a null or an invalid character. Remove it.")
    outputs = checks.integer("num_outputs", num_outputs)
    if outputs > MOST_TENSORS:
        raise InputError(f"num_outputs is {outputs}, over the limit of {MOST_TENSORS}.")
    if len(scalars) > MOST_SCALARS:
        raise InputError(f"there are {len(scalars)} scalars, over the limit of {MOST_SCALARS}.")
    for name in RESERVED:
        if name in scalars:
            raise InputError(f"a scalar cannot be named {name!r}. Give it another name.")

    result, name, parameters = _entry(_last_header(_NOT_CODE.sub(_blank, text)))
    returns = result != "void"
    if returns and outputs > 1:
        raise InputError(
            f"{name} returns one value, but num_outputs is {outputs}. Make it void, and give it "
            f"{outputs} T& parameters."
        )
    optional = 0
    if returns:
        while parameters[1:] and parameters[-1].has_default and parameters[-1].name not in scalars:
            if len(parameters) <= len(scalars) + 1:
                break
            parameters.pop()
            optional += not scalars
    else:
        written = [each.is_written for each in parameters]
        if sum(written) != outputs or not all(written[-outputs:]):
            raise InputError(
                f"{name} is void and num_outputs is {outputs}, so it must end with exactly "
                f"{outputs} T& parameters, but it has {sum(written)} in all."
            )
        del parameters[-outputs:]
    inputs = len(parameters) - len(scalars)
    if not 1 <= inputs <= MOST_TENSORS:
        raise InputError(
            f"{name} reads {len(parameters)} parameters and has {len(scalars)} scalars, but that "
            f"must leave 1 to {MOST_TENSORS} inputs."
        )
    order = _scalar_order(name, [each.name for each in parameters], list(scalars))
    for each in parameters[inputs:]:
        if each.is_deduced:
            raise InputError(
                f"the scalar {each.name!r} of {name} needs one type for all its values. Declare "
                "it with the first template parameter, or as a double, an int or a bool."
            )
    values = tuple(Scalar.of(each, scalars[each]) for each in order)
    return Function(
        text, name, inputs, values, outputs, returns, min(optional, MOST_TENSORS - inputs)
    )


def _blank(match: re.Match[str]) -> str:
    if match["unclosed"] is not None:
        raise InputError("a comment in the source is never closed. End it with */.")
    return " "


def _last_header(code: str) -> str:
    """What stands before the last outermost braces."""
    depth, start, header = 0, 0, None
    for mark in re.finditer(r"[{};]", code):
        if mark[0] == "{" and not depth:
            header = code[start : mark.start()]
        depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        if depth < 0:
            break
        if not depth:
            start = mark.end()
    if depth:
        raise InputError("the braces in the source do not match.")
    if header is None or code[start:].strip():
        raise InputError(f"the source must end with a function template, such as: {_EXAMPLE}")
    return " ".join(header.split())


def _entry(header: str) -> tuple[str, str, list[_Parameter]]:
    rest = header.removeprefix("template").lstrip()
    if header.startswith("template") and rest.startswith("<"):
        end = _closing(rest, "<>")
        deduced = {"auto", *(_parameter(each).name for each in _split(rest[1:end])[1:])}
        rest = rest[end + 1 :]
        front, bracket, rest = rest.partition("(")
        front = " ".join(_QUALIFIERS.sub(" ", front).split())
        if bracket and (match := _RESULT_AND_NAME.fullmatch(front)):
            listed = rest[: _closing(bracket + rest, "()") - 1]
            return match["result"], match["name"], [_parameter(p, deduced) for p in _split(listed)]
    raise InputError(
        f"cannot read the last function's signature, {header!r:.200}. It needs a template, a "
        f"return type and a name without spaces, as in: {_EXAMPLE}"
    )


def _closing(text: str, pair: str) -> int:
    """Where the bracket that starts the text is closed."""
    depth = 0
    for index, character in enumerate(text):
        depth += (character == pair[0]) - (character == pair[1])
        if not depth:
            return index
    raise InputError(f"a {pair[0]} in the last function's signature is never closed.")


def _split(listed: str) -> list[str]:
    parts, depth = [""], 0
    for character in listed:
        depth += (character in "<([") - (character in ">)]")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [] if parts[0].strip() in ("", "void") else parts


def _parameter(text: str, deduced: Collection[str] = ()) -> _Parameter:
    declared, equals, _ = text.partition("=")
    words = _WORD.findall(declared)
    is_written = declared.count("&") == 1 and "const" not in words
    name, is_deduced = words[-1] if len(words) > 1 else "", any(each in deduced for each in words)
    return _Parameter(name, is_written, bool(equals), is_deduced)


def _scalar_order(name: str, parameters: list[str], given: list[str]) -> list[str]:
    """By name where the names are the parameters', and else in their own order, as in PyTorch."""
    last = parameters[len(parameters) - len(given) :]
    if sorted(last) == sorted(given):
        return last
    for scalar, parameter in zip(given, last, strict=True):
        if scalar != parameter and scalar in parameters:
            raise InputError(
                f"the scalar {scalar!r} would go to the parameter {parameter!r} of {name}. Put "
                "the scalars after the inputs, and give each a default under its own name."
            )
    return given
