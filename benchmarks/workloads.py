"""What is measured."""

from dataclasses import dataclass
from typing import NamedTuple


class Precision(NamedTuple):
    name: str
    dtype: str
    allow_tf32: bool
    tolerance: float  # for ‖out - ref‖ / ‖ref‖, against float64


FLOAT16 = Precision("float16", "float16", False, 4e-3)
FLOAT32 = Precision("float32", "float32", False, 1e-5)
TF32 = Precision("tf32", "float32", True, 4e-3)  # its mantissa is float16's
PRECISIONS = (FLOAT16, FLOAT32, TF32)


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    shape: tuple[int, ...]
    precisions: tuple[Precision, ...] = (FLOAT16,)

    @property
    def family(self) -> str:
        return self.model.partition("-")[0]


@dataclass(frozen=True)
class BareLayer:
    """A Conv2d with ReLU on a channels-last input."""

    name: str
    shape: tuple[int, int, int, int]
    out_channels: int
    kernel_size: int
    stride: int
    precisions: tuple[Precision, ...] = PRECISIONS


WORKLOADS = (
    Workload("wenet.b32", "wenet-conv2d4", (32, 1000, 80), PRECISIONS),
    Workload("wenet.b1", "wenet-conv2d4", (1, 1000, 80), PRECISIONS),
    Workload("wenet.chunk", "wenet-conv2d4", (1, 67, 80), PRECISIONS),
    Workload("whisper.b16", "whisper-large-v3", (16, 128, 3000)),
    Workload("whisper.b1", "whisper-large-v3", (1, 128, 3000)),
)
LAYERS = tuple(
    layer
    for batch in (1, 32)
    for layer in (
        BareLayer(f"layer.conv1.b{batch}", (batch, 1, 1000, 80), 256, 3, 2),
        BareLayer(f"layer.conv2.b{batch}", (batch, 256, 499, 39), 256, 3, 2),
        BareLayer(f"layer.linear.b{batch}", (batch, 4864, 249, 1), 256, 1, 1),
    )
)
