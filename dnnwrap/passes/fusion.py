"""Fusion of a graph's nodes into steps, the units that providers offer candidates for."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.ir.graph import Constant, Node, Value
from dnnwrap.ir.ops import (
    Activation,
    ActivationFn,
    Add,
    BatchNorm,
    Bias,
    Conv,
    Flatten,
    Glu,
    Map,
    Norm,
    Op,
    Pad,
    Pool,
)
from dnnwrap.ir.window import Window

_EPILOGUE: tuple[type[Op], ...] = (Bias, Add, Activation)  # in the order that a step applies them
_TAKE_EPILOGUES = (Conv, Norm, Pool, Glu, Bias, Add)


@dataclass(frozen=True, eq=False)
class Step:
    """An op with its epilogue. The op may itself be part of an epilogue."""

    layer: str
    ops: tuple[Op, ...]
    operands: Mapping[str, Value]
    y: Value
    labels: tuple[str, ...]  # what went into the step, for people
    other_results: Mapping[str, Value] = field(default_factory=dict)

    @property
    def activation(self) -> ActivationFn | None:
        last = self.ops[-1]
        return last.name if isinstance(last, Activation) else None


def fuse(nodes: Sequence[Node], kept: Collection[Value] = ()) -> list[Step]:
    """A tensor that is `kept` stays the result of a step, even if another node reads it."""
    readers = Counter([*kept, *(value for node in nodes for value in node.operands.values())])
    steps: dict[Value, Step] = {}  # by result
    for node in nodes:
        step = _alone(node)
        # A conv that has taken in a pad may go on to take in the flatten before that.
        while (x := step.operands["x"]) in steps and readers[x] == 1:
            merged = next(filter(None, (rule(steps[x], step) for rule in _RULES)), None)
            if merged is None:
                break
            step = merged
            del steps[x]
            if len(step.ops) > 1:
                break
        steps[step.y] = step
    return list(steps.values())


def _alone(node: Node) -> Step:
    match op := node.op:
        case Activation():
            label = str(op.name)
        case Map():
            label = op.function.name
        case _:
            label = op.label
    return Step(node.layer, (op,), node.operands, node.y, (label,), node.other_results)


def _with_epilogue(first: Step, second: Step) -> Step | None:
    last = type(first.ops[-1])
    allowed = _EPILOGUE[_EPILOGUE.index(last) + 1 :] if last in _EPILOGUE else _EPILOGUE
    if not isinstance(first.ops[0], _TAKE_EPILOGUES) or not isinstance(second.ops[0], allowed):
        return None
    operands = {**second.operands, **first.operands}
    return Step(
        first.layer, first.ops + second.ops, operands, second.y, first.labels + second.labels
    )


def _with_batch_norm(first: Step, second: Step) -> Step | None:
    """A batch norm after a conv is the same conv with other weights."""
    conv, *epilogue = first.ops
    if not isinstance(conv, Conv) or epilogue not in ([], [Bias()]):
        return None
    if not isinstance(second.ops[0], BatchNorm):
        return None
    operands = {**second.operands, **first.operands}
    given = {role: each for role, each in operands.items() if isinstance(each, Constant)}
    if len(given) < len(operands) - 1:
        return None
    exact = {role: each.precise.astype(np.float64) for role, each in given.items()}
    mean, scale = exact["statistics"][0, 0]
    dtype = given["weight"].data.dtype
    with np.errstate(all="ignore"):
        weight = exact["weight"] * scale[:, None, None, None]
        bias = (exact.get("bias", 0) - mean) * scale + exact["shift"]
        folded = {"weight": Constant(weight.astype(dtype)), "bias": Constant(bias.astype(dtype))}
        lost = np.linalg.norm(folded["weight"].data.astype(np.float64) - weight)
        is_in_range = lost <= float(np.spacing(dtype.type(1))) * np.linalg.norm(weight)
    if not is_in_range or not np.isfinite(folded["bias"].data).all():
        return None  # they overflow or underflow, which the norm's own float32 does not
    labels = first.labels + second.labels
    return Step(first.layer, (conv, Bias()), {"x": operands["x"], **folded}, second.y, labels)


def _with_pad(first: Step, second: Step) -> Step | None:
    pad, conv = first.ops[0], second.ops[0]
    if not (isinstance(pad, Pad) and len(first.ops) == 1 and isinstance(conv, Conv)):
        return None
    rows, columns = (
        replace(own, before=own.before + more.before, after=own.after + more.after)
        for own, more in zip(conv.windows(), pad.windows(), strict=True)
    )
    padded = replace(conv, rows=rows, columns=columns)
    operands = {**second.operands, "x": first.operands["x"]}
    return Step(second.layer, (padded,), operands, second.y, first.labels + second.labels)


def _with_flatten(first: Step, second: Step) -> Step | None:
    """A dense conv of flattened frames is a conv whose kernel spans all the columns."""
    flatten, conv, weight = first.ops[0], second.ops[0], second.operands.get("weight")
    if not (isinstance(flatten, Flatten) and isinstance(conv, Conv)):
        return None
    if not isinstance(weight, Constant) or conv.groups != 1 or conv.columns != Window():
        return None
    channels = conv.in_channels // flatten.columns

    def permuted(values: NDArray[Any]) -> NDArray[Any]:
        by_channel = values.reshape(conv.out_channels, conv.rows.size, channels, flatten.columns)
        return np.ascontiguousarray(by_channel.transpose(0, 1, 3, 2))

    unrounded = None if weight.unrounded is None else permuted(weight.unrounded)
    wide = replace(conv, in_channels=channels, columns=Window(flatten.columns))
    operands = {"x": first.operands["x"], "weight": Constant(permuted(weight.data), unrounded)}
    return Step(second.layer, (wide,), operands, second.y, first.labels + second.labels)


# In each, the second step is a single op.
_RULES = (_with_epilogue, _with_batch_norm, _with_pad, _with_flatten)
