"""WeNet's subsampling, and what other toolkits have of the same form."""

from torch import nn

from dnnwrap.runtime import Runtime
from dnnwrap.torch import deferred, stages
from dnnwrap.torch.deferred import Inlined, Op
from dnnwrap.torch.replacement import Replacement
from dnnwrap.torch.runners import FrontEnd
from dnnwrap.torch.stages import Module, Stage

_REHEARSED = (2, 1000, 500)  # batch, time, frequencies


class WeNet(Inlined):
    description = "WeNet's subsampling"

    def parts(self) -> list[Module]:
        return _parts(self.module)


def _parts(module: Module) -> list[Module]:
    """The convolutions' container, what it holds, and last the Linear."""
    conv, linear = module._modules.get("conv"), module._modules.get("linear")
    if not isinstance(conv, nn.Sequential):
        return []
    if linear is None:
        linear = module._modules.get("out")
    holders = []
    if isinstance(linear, nn.Sequential) and len(linear):
        holders, linear = [linear], next(iter(linear._modules.values()))
    return [*holders, conv, *conv._modules.values(), linear]


def recognize(module: Module, runtime: Runtime | None) -> Replacement | None:
    parts = _parts(module)
    if not parts or not isinstance(parts[-1], nn.Linear) or not len(module.conv):
        return None
    layers, linear = list(module.conv), stages.check(parts[-1], nn.Linear)
    if not isinstance(layers[0], nn.Conv2d) or layers[0].in_channels != 1:
        return None
    for index, layer in enumerate(layers):
        stages.check(layer, nn.ReLU if index % 2 else nn.Conv2d)
    convs = layers[::2]
    run = [*(Stage(conv, "relu") for conv in convs), Stage(linear)]
    front_end = FrontEnd(type(module).__name__, run, runtime, "NHW")
    wenet = WeNet(module, front_end, [*map(stages.check, parts)])

    expected: list[Op] = [("unsqueeze", 1)]
    for conv in convs:
        expected += [("conv2d", conv.weight), ("relu",)]
    ops, size = wenet.trace(_REHEARSED), ("size",)
    if len(ops) > len(expected) and ops[len(expected)][0] == "size":
        expected.append(size)
    batch, channels, time, bins = front_end.convolved_size(_REHEARSED)
    sizes = [(batch, time, channels * bins), (batch, time, -1), (batch, -1, channels * bins)]
    is_view = len(ops) > 1 and ops[-2][0] == "view" and ops[-2][1:] in sizes
    expected += [("transpose", 1, 2), ops[-2] if is_view else ("flatten", 2)]
    deferred.check_ops(ops, [*expected, ("linear", linear.weight)])
    return wenet
