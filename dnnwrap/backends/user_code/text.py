"""The text that goes before our own code. The user's names are global, and ours are in dnnwrap."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.function import Function

_OWN_LINES = '#line 1 "dnnwrap"\n'
_MOST_MESSAGE_LINES = 40
_VALUE_TYPES = {
    **{"bool": "bool", "float32": "float", "float64": "double"},
    **{"complex64": "std::complex<float>", "complex128": "std::complex<double>"},
}


class Code(NamedTuple):
    function: Function
    text: str
    name: str  # that our code calls it by

    def before(self, own: str) -> str:
        return f"{self.text}namespace dnnwrap {{\n{own}\n}}\n"

    def error(self, compiler: str, log: str) -> InputError:
        """The compiler's message, and the lines of the user's that it names."""
        name, lines = self.function.name, self.function.source.split("\n")
        told = "\n".join(log.strip().splitlines()[:_MOST_MESSAGE_LINES])
        cited = {int(each) for each in re.findall(rf"\b{name}\.cpp[(:](\d+)", told)}
        shown = [f"{n:4} | {line}" for n, line in enumerate(lines, start=1) if n in cited]
        return InputError("\n".join([f"{compiler} cannot compile {name}:", told, *shown]))


def value_type(dtype: DType) -> str:
    """`T`, for a dtype that is computed in."""
    return _VALUE_TYPES.get(dtype.name, f"{dtype.name}_t")


def as_call(function: Function) -> Code:
    """call(inputs, scalars, outputs), on three arrays. The scalars' values are not in it."""
    blank = tuple(each._replace(whole=0, bits=0) for each in function.scalars)
    return _as_call(replace(function, scalars=blank))


@functools.lru_cache(256)
def _as_call(function: Function) -> Code:
    arguments = [f"in[{index}]" for index in range(function.inputs)]
    arguments += [f"scalars[{index}]" for index in range(len(function.scalars))]
    arguments += [f"out[{index}]" for index in range(function.outputs) if not function.returns]
    call = f"::{function.name}<Value>({', '.join(arguments)})"
    # A macro of the user's must not reach into our code.
    macros = re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", function.source, re.MULTILINE)
    text = (
        "".join(map(header, ("dialect.h", "complex.h")))
        + f'#line 1 "{function.name}.cpp"\n{function.source}\n\n{_OWN_LINES}'
        + "".join(f"#undef {name}\n" for name in macros)
        + "namespace dnnwrap {\ntemplate <typename Value>\n"
        + "inline void call(Value* in, const Scalar* scalars, Value* out) {\n"
        + f"  {f'out[0] = Value({call})' if function.returns else call};\n}}\n}}\n"
    )
    return Code(function, text, "call")


@functools.lru_cache(256)
def as_activation(function: Function) -> Code:
    """activation::custom(float). The scalars are constants, since an epilogue has no arguments."""
    scalars = "".join(
        f"{{int64_t({each.whole % 2**64}u), __longlong_as_double({each.bits % 2**64}u)}}, "
        for each in function.scalars
    )
    text = (
        "namespace dnnwrap::activation {\ninline float custom(float x) {\n"
        f"  const Scalar scalars[] = {{{scalars}{{}}}};\n"
        "  float y = 0;\n  call(&x, scalars, &y);\n  return y;\n}\n}\n"
    )
    return Code(function, as_call(function).text + text, "custom")


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
