"""What is measured."""

from dataclasses import dataclass, replace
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
    meets_compilers: bool = True  # which take up to minutes for each


@dataclass(frozen=True)
class Network(Workload):
    """A model of `peers.networks`. Its input's second axis is time, and holds 10 s of audio."""


@dataclass(frozen=True)
class BareLayer:
    """A Conv2d with ReLU on a channels-last input."""

    name: str
    shape: tuple[int, int, int, int]
    out_channels: int
    kernel_size: int
    stride: int
    precisions: tuple[Precision, ...] = PRECISIONS


_OTHER_MODELS = {
    "wenet-conv2d6": (32, 1000, 80),
    "wenet-conv2d8": (32, 1000, 80),
    "nemo-dw-striding-causal": (32, 1000, 80),
    "whisper-tiny": (16, 80, 3000),
    "whisper-base": (16, 80, 3000),
    "whisper-small": (16, 80, 3000),
    "whisper-medium": (16, 80, 3000),
    "wav2vec2-large": (16, 160_000),
    "conformer-conv": (32, 250, 256),
    "conformer-conv-causal": (32, 250, 256),
    "wespeaker-resnet34": (32, 1000, 80),
    "resnet18": (32, 3, 224, 224),
}
WORKLOADS = (
    Workload("wenet.b32", "wenet-conv2d4", (32, 1000, 80), PRECISIONS),
    Workload("wenet.b1", "wenet-conv2d4", (1, 1000, 80), PRECISIONS),
    Workload("wenet.chunk", "wenet-conv2d4", (1, 67, 80), PRECISIONS),
    Workload("whisper.b16", "whisper-large-v3", (16, 128, 3000)),
    Workload("whisper.b1", "whisper-large-v3", (1, 128, 3000)),
    Workload("nemo.b32", "nemo-dw-striding", (32, 1000, 80)),
    Workload("nemo.b1", "nemo-dw-striding", (1, 1000, 80)),
    Workload("w2v.b16", "wav2vec2-base", (16, 160_000)),
    Workload("w2v.b1", "wav2vec2-base", (1, 160_000)),
    *(
        Workload(f"model.{model}", model, shape, meets_compilers=False)
        for model, shape in _OTHER_MODELS.items()
    ),
)
WHOLE_NETWORKS = (
    Network("speaker.resnet34", "wespeaker-resnet34-embedding", (32, 1000, 80)),
    Network("speaker.ecapa", "ecapa-tdnn", (32, 1000, 80)),
    Network("dac.encode", "dac-encoder", (8, 240_000)),
    Network("dac.decode", "dac-decoder", (8, 750, 1024)),
    Network("mimi.encode", "mimi-encoder", (16, 240_000)),
    Network("mimi.decode", "mimi-decoder", (16, 250, 512)),
    Network("hifigan", "hifigan", (16, 625, 80)),
)
NETWORKS = (
    *WHOLE_NETWORKS,
    *(Network(f"{each.name}.b1", each.model, (1, *each.shape[1:])) for each in WHOLE_NETWORKS),
    Network("model.hifigan-v1", "hifigan-v1", (16, 861, 80), meets_compilers=False),
    Network("model.zipformer", "zipformer", (32, 1000, 80), meets_compilers=False),
    Network("model.moonshine", "moonshine", (16, 160_000), meets_compilers=False),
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


def _on_the_cpu(workload: Workload) -> Workload:
    """One item, which for a whole network is a fifth as long."""
    _, first, *rest = workload.shape
    shape = (1, first // 5 if workload.model in _SLOW_ON_THE_CPU else first, *rest)
    return replace(workload, name=f"cpu.{workload.model}", shape=shape, precisions=(FLOAT32,))


_SLOW_ON_THE_CPU = {"hifigan-v1", *(each.model for each in WHOLE_NETWORKS)}
_LARGEST = {each.model: each for each in reversed((*WORKLOADS, *NETWORKS))}
ON_THE_CPU = tuple(_on_the_cpu(_LARGEST[model]) for model in sorted(_LARGEST))
