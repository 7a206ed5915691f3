"""A layer norm or an RMS norm, found in the means and the roots that spell it out.

The steps on the way cannot run. With v for x, or for x less its mean over the channels, they are
"power", the mean of v squared plus an epsilon, its root "rms", and "1/rms".
"""

from typing import Any

from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Step, Tensor, Unsupported, partial_step
from dnnwrap.nn.layers.norms import LayerNorm, RMSNorm


def mean(x: Tensor, dim: int, keeps_dims: bool) -> Tensor:
    """Over the channels."""
    match x.step:
        case Step("square" | "squared", (v,)):
            step = partial_step("power", v, v, 0.0)
        case _:
            step = partial_step("mean over the channels", x.step, x.step)
    return Tensor(step, (*x.axes[:dim], *[""] * keeps_dims, *x.axes[dim + 1 :]), x.sizes)


def variance(x: Tensor, dim: int, keeps_dims: bool, correction: float) -> Tensor:
    if correction:
        raise Unsupported("it is over the channels, with a correction")
    centred = partial_step("centred", x.step, x.step)
    return mean(x.holding(partial_step("squared", centred, centred)), dim, keeps_dims)


def continued(b: Builder, op: str, *operands: Any) -> Tensor | None:
    """The result of a pointwise op, if it is the next of such a norm."""
    x = next(each for each in operands if isinstance(each, Tensor))
    steps = [each.step if isinstance(each, Tensor) else each for each in operands]
    tensors = sorted((t for t in operands if isinstance(t, Tensor)), key=lambda t: len(t.letters))
    if len({tuple(a.replace("C", "") for a in each.axes) for each in tensors}) > 1:
        return None
    match op, *steps:
        case "sub", v, Step("mean over the channels", (same,)) if same is v:
            step = partial_step("centred", v, v)
        case ("square", Step("centred") as v) | ("pow", Step("centred") as v, 2.0):
            step = partial_step("squared", v, v)
        case "mul", Step("centred") as v, same if same is v:
            step = partial_step("squared", v, v)
        case "add", Step("power", (v, 0.0)), float(eps):
            step = partial_step("power", v, v, eps)
        case ("sqrt", Step("power", (v, eps))) | ("pow", Step("power", (v, eps)), 0.5):
            step = partial_step("rms", v, v, eps)
        case (
            ("rsqrt", Step("power", (v, eps)))
            | ("pow", Step("power", (v, eps)), -0.5)
            | ("reciprocal", Step("rms", (v, eps)))
        ):
            step = partial_step("1/rms", v, v, eps)
        case (
            ("div", Step() as v, Step("rms", (same, eps)))
            | ("mul", Step() as v, Step("1/rms", (same, eps)))
            | ("mul", Step("1/rms", (same, eps)), Step() as v)
        ) if _source(v) == _source(same):
            kind, source = _source(v)
            layer = kind(x.channels, eps, False, dtype=b.dtype)
            step = b.add(kind.__name__.lower(), (), layer, source)
        case _:
            return None
    return tensors[-1].holding(step)


def _source(v: Step) -> tuple[Any, Step]:
    return (LayerNorm, v.operands[0]) if v.op == "centred" else (RMSNorm, v)
