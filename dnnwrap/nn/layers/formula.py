"""Pointwise arithmetic in Python's syntax. It is parsed, and never evaluated as Python."""

import ast
from collections.abc import Sequence

import numpy as np

from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.expression import Expr
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.ir.op import numbered, with_channels
from dnnwrap.nn.layer import Weight
from dnnwrap.nn.layers.branches import Join
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.pointwise import Extent, Pointwise

INPUTS = ("x", "y", "z")
MAX_CHARACTERS, MAX_OPERATIONS, MAX_WEIGHTS = 1024, 100, 8

_Term = Expr | float
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_FUNCTIONS = {  # with the number of arguments
    **dict.fromkeys(("sin", "cos", "exp", "log", "log1p", "sqrt", "abs", "erf", *ACTIVATIONS), 1),
    **{"maximum": 2, "minimum": 2, "if_positive": 3},
}
_X = Expr("x")
_ROOT = Expr("sqrt", (_X,))
_POWERS = {1.0: _X, 2.0: _X * _X, 3.0: _X * _X * _X, 0.5: _ROOT}
_POWERS |= {-power: 1 / each for power, each in _POWERS.items()}


class Formula(Join):
    """Of the inputs x, y and z. Any other name is a weight, with one value for each channel."""

    def __init__(self, formula: str, channels: int, dtype: DType) -> None:
        super().__init__(dtype)
        self.formula = checks.text("formula", formula)
        self._channels = checks.integer("channels", channels)
        with checks.blamed(f"the formula {checks.shown(formula)}"):
            parser = _Parser(formula)
        self._steps, self._reads = parser.steps, [n for n in INPUTS if n in parser.names]
        for key in parser.weights:
            self._weights[key] = Weight(
                "C", (self._channels,), dtypes.FLOAT32, typical=1, fan_in=0, is_vector=True
            )

    def join(self, graph: Graph, name: str, inputs: Sequence[Value]) -> Value:
        least = INPUTS.index(self._reads[-1]) + 1
        with checks.blamed(f"layer {name!r}"):
            if not least <= len(inputs) <= len(INPUTS):
                raise InputError(
                    f"its formula reads {checks.listing(self._reads)}, so it takes {least} to "
                    f"{len(INPUTS)} inputs, not {len(inputs)}. They are x, y and z in order."
                )
            with_channels(inputs[0].type, self._channels)
        # The op's x gives the result its shape, so frames come before vectors.
        given = sorted(zip(INPUTS, inputs, strict=False), key=lambda e: not e[1].type.is_ragged)
        x, *others = (value for _, value in given)
        keys = [*(key for key, _ in given), *self._weights]
        names = dict(zip(keys, numbered("x", len(keys)), strict=True))
        names |= {str(number): f"t{number}" for number in range(len(self._steps))}
        extents = [Extent.of(each.type, x.type) for each in others]
        extents += [Extent.CHANNEL] * len(self._weights)
        op = Pointwise(tuple(step.renamed(names) for step in self._steps), tuple(extents))
        tables = (weight.constant for weight in self._weights.values())
        return graph.add(name, op, x, *others, *tables, label="formula")


class _Parser:
    """Its steps know each other by their numbers, which no name can be."""

    def __init__(self, text: str) -> None:
        self.steps: list[Expr] = []
        self.names: dict[str, None] = {}
        _check_count(len(text), MAX_CHARACTERS, "characters")
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError("it is not arithmetic in Python's syntax, as 2 * x + y is.") from None
        count = sum(isinstance(each, ast.BinOp | ast.UnaryOp | ast.Call) for each in ast.walk(tree))
        _check_count(count, MAX_OPERATIONS, "operations")
        result = self._term(tree)
        self.weights = [name for name in self.names if name not in INPUTS]
        _check_count(len(self.weights), MAX_WEIGHTS, "weights")
        if len(self.weights) == len(self.names) or not isinstance(result, Expr):
            raise InputError("it reads no input. Use x, y or z.")
        self.steps.append(result)

    def _term(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(value=int(value) | float(value)) if not isinstance(value, bool):
                return checks.number("each number", value)
            case ast.Name(id=name):
                self.names[name] = None
                return Expr(name)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self._term(operand)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._applied(node, "neg", [operand])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return self._applied(node, _OPERATORS[type(op)], [left, right])
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                name = checks.choice("function", name, _FUNCTIONS)
                if len(arguments) != _FUNCTIONS[name]:
                    raise InputError(
                        f"the arguments of {name} must number {_FUNCTIONS[name]}, not "
                        f"{len(arguments)}."
                    )
                return self._applied(node, name, arguments)
        raise InputError(
            f"{checks.shown(ast.unparse(node))} is not supported. Use names, numbers, + - * / ** "
            "and calls of functions, without keywords."
        )

    def _applied(self, node: ast.expr, name: str, arguments: Sequence[ast.expr]) -> _Term:
        terms = [self._term(each) for each in arguments]
        first, last = terms[0], terms[-1]
        of_x = ACTIVATIONS[name].expression if name in ACTIVATIONS else None
        if not any(isinstance(each, Expr) for each in terms):
            with np.errstate(all="ignore"):
                value = (of_x or Expr(name, tuple(terms))).evaluate({"x": np.asarray(first)})
            return checks.number(ast.unparse(node), float(value))
        if name == "pow" and isinstance(last, float):
            of_x = _POWERS.get(last)
        if of_x and isinstance(first, Expr):
            if first.arguments:  # a step of its own, since it may be read many times
                self.steps.append(first)
                first = Expr(str(len(self.steps) - 1))
            return of_x.renamed({"x": first.name})
        # C++ refuses a constant that rounds to zero.
        return Expr(name, tuple(t if isinstance(t, Expr) or np.float32(t) else 0.0 for t in terms))


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"it has {count} {what}, over the limit of {limit}. Split it in two.")
