"""What a model's weights do not tell about it."""

from typing import NamedTuple

EPSILON = 1e-5  # of every norm

WENET_STRIDES = {
    "wenet-conv2d4": {"conv.0": 2, "conv.2": 2},
    "wenet-conv2d6": {"conv.0": 2, "conv.2": 3},
    "wenet-conv2d8": {"conv.0": 2, "conv.2": 2, "conv.4": 2},
}
LINEAR_AFTER_FLATTEN = {
    "wenet-conv2d4": "out.0",
    "wenet-conv2d6": "linear",
    "wenet-conv2d8": "linear",
    "nemo-dw-striding": "out",
    "nemo-dw-striding-causal": "out",
}
NEMO_PAIRS = (("conv.2", "conv.3"), ("conv.5", "conv.6"))  # depthwise, then pointwise
WAV2VEC2_STRIDES = {f"conv_layers.{index}": 2 if index else 5 for index in range(7)}
CONFORMER_CONTEXT = 14  # the frames that the depthwise layer reads beside its own

_RESNETS = {  # blocks in each stage, and the name of a skip's projection
    "wespeaker-resnet34": ((3, 4, 6, 3), "shortcut"),
    "resnet18": ((2, 2, 2, 2), "downsample"),
}


class Block(NamedTuple):
    name: str
    stride: int
    projection: str | None


def family(model: str) -> str:
    return model.partition("-")[0]


def is_causal(model: str) -> bool:
    return model.endswith("-causal")


def blocks(model: str) -> list[Block]:
    """A ResNet's, in order."""
    counts, skip = _RESNETS[model]
    return [
        Block(f"layer{stage}.0", 2, f"layer{stage}.0.{skip}")
        if stage > 1 and index == 0
        else Block(f"layer{stage}.{index}", 1, None)
        for stage, count in enumerate(counts, start=1)
        for index in range(count)
    ]
