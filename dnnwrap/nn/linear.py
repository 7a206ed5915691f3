"""The dense layer, which runs as a 1x1 convolution."""

from dnnwrap import checks
from dnnwrap import runtime as runtimes
from dnnwrap.errors import InputError
from dnnwrap.graph.ops import Conv
from dnnwrap.nn.conv import ConvBlock
from dnnwrap.planning.program import Port
from dnnwrap.runtime import Runtime

_AXES_BY_RANK = {1: "C", 2: "NC", 3: "NHC", 4: "NHWC"}


class Linear(ConvBlock):
    """activation(x @ weight.T + bias + residual), over the last of up to four axes."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
        *,
        activation: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("Linear"):
            self.in_features = checks.integer("in_features", in_features)
            self.out_features = checks.integer("out_features", out_features)
            conv = Conv(self.in_features, self.out_features)
            super().__init__(conv, "NC", bias, activation, dtype, runtimes.choose(runtime, device))

    def ports(self, rank: int) -> tuple[Port, Port]:
        if rank not in _AXES_BY_RANK:
            raise InputError(
                f"Linear: the input has {rank} axes, but must have 1 to 4. Reshape it."
            )
        axes, names = _AXES_BY_RANK[rank], ("*",) * (rank - 1) + ("features",)
        return Port("input", axes, names, self.in_features), Port("result", axes, names)

    def __repr__(self) -> str:
        return self._repr_with()
