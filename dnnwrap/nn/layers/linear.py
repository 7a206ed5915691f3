"""The dense layer, which runs as a 1x1 convolution."""

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.layers.conv import ConvModule
from dnnwrap.ops.conv import Conv
from dnnwrap.runtime import Runtime


class Linear(ConvModule):
    """activation(x @ weight.T + bias + residual), over the last of up to four axes."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
        *,
        activation: geometry.AnyActivation = None,
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("Linear"):
            self.in_features = checks.integer("in_features", in_features)
            self.out_features = checks.integer("out_features", out_features)
            conv = Conv(self.in_features, self.out_features)
            super().__init__(conv, "NC", bias, activation, dtype, runtimes.choose(runtime, device))

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        return geometry.io_specs_of_any_rank("Linear", rank, True, self.in_features)

    def __repr__(self) -> str:
        return self._repr_with()
