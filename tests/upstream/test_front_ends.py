"""Each front-end against its PyTorch reference, with random weights under upstream's keys."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import dnnwrap as dw
from dnnwrap.base import settings
from tests.reference import DTYPES, assert_close, f64, normal
from tests.upstream import references


@dataclass(frozen=True)
class FrontEnd:
    model: str
    build: Callable[[], torch.nn.Module]
    prefix: str
    shape: tuple[int | None, ...]  # of an item, with None for time or height
    lengths: tuple[int, ...] = (70, 41, 1, 24)  # the longest first
    out_time_axis: int = 0

    @property
    def time_axis(self):
        return self.shape.index(None)

    @functools.cached_property
    def module(self):
        return references.randomized(self.build())

    def checkpoint(self):
        state = {self.prefix + key: each for key, each in self.module.state_dict().items()}
        if ".0." in self.prefix:  # one block of many, and not the first in the file
            other = references.randomized(self.build(), seed=1).state_dict()
            prefixes = (self.prefix.replace(".0.", f".{index}.") for index in (1, 10))
            state = {prefix + key: other[key] for prefix in prefixes for key in other} | state
        state["fc.weight"] = torch.ones(4, 4)  # outside the prefix, or what a ResNet stops before
        return {k: (v.float() if v.is_floating_point() else v).numpy() for k, v in state.items()}

    def load(self, runtime, dtype="float32"):
        return dw.load(self.model, self.checkpoint(), dtype, runtime)

    def item(self, length, seed=0):
        shape = [length if size is None else size for size in self.shape]
        return normal(np.random.default_rng([length, seed]), shape)

    def alone(self, item):
        return self.module(torch.from_numpy(f64(item))[None])[0].numpy()


def by_model(*front_ends):
    return {each.model: each for each in front_ends}


MELS, SAMPLES = (None, 80), (2700, 1723, 400, 1039)
NEMO, CONFORMER = "encoder.pre_encode.", "encoder.encoders.0.conv_module."
WAV2VEC2 = "wav2vec2.feature_extractor."
FRONT_ENDS = by_model(
    FrontEnd("nemo-dw-striding", references.NemoSubsampling, NEMO, MELS),
    FrontEnd("nemo-dw-striding-causal", partial(references.NemoSubsampling, True), NEMO, MELS),
    *(
        FrontEnd(model, partial(references.Wav2Vec2Convolutions, norm), WAV2VEC2, (None,), SAMPLES)
        for model, norm in (("wav2vec2-base", "group"), ("wav2vec2-large", "layer"))
    ),
    *(
        FrontEnd(model, partial(references.ConformerConvolution, causal), CONFORMER, (None, 256))
        for model, causal in (("conformer-conv", False), ("conformer-conv-causal", True))
    ),
    FrontEnd("wespeaker-resnet34", references.WeSpeakerResNet34, "", MELS, out_time_axis=1),
    FrontEnd("resnet18", references.resnet18, "", (3, None, 45), lengths=(141,)),
)
IN_TIME = [name for name in FRONT_ENDS if name != "resnet18"]
OTHER_SPELLINGS = by_model(
    FrontEnd("nemo-dw-striding", references.parakeet_subsampling, "encoder.subsampling.", MELS),
    FrontEnd("whisper-tiny", references.OpenAiWhisper, "encoder.", (80, None)),
    *(
        FrontEnd(f"wenet-conv2d{rate}", partial(references.EspnetSubsampling, rate), "", MELS)
        for rate in (4, 6, 8)
    ),
)


@pytest.fixture
def deployed_dtype(device):
    """One dtype for each backend, since on a GPU every other one has its own kernels to build."""
    return "float16" if device == "cuda" else "float32"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_dense_batch(runtime, name, dtype):
    front_end = FRONT_ENDS[name]
    items = [front_end.item(front_end.lengths[0], seed) for seed in range(2)]
    for item, found in zip(items, front_end.load(runtime, dtype)(np.stack(items)), strict=True):
        assert_close(found, front_end.alone(item), dtype)


@pytest.mark.parametrize("name", OTHER_SPELLINGS)
def test_another_toolkits_keys(name):
    front_end = OTHER_SPELLINGS[name]
    item = front_end.item(front_end.lengths[0])
    with dw.Runtime("cpu") as runtime:
        assert_close(front_end.load(runtime)(item[None])[0], front_end.alone(item))


@pytest.mark.parametrize("name", IN_TIME)
def test_a_padded_batch_equals_each_item_alone(runtime, name, deployed_dtype):
    front_end = FRONT_ENDS[name]
    items = [front_end.item(length) for length in front_end.lengths]
    padded = np.full((len(items), *items[0].shape), np.nan, np.float32)
    for row, item in zip(padded, items, strict=True):
        row[tuple(map(slice, item.shape))] = item
    y, lengths = front_end.load(runtime, deployed_dtype)(padded, front_end.lengths)
    for item, row, length in zip(items, y, lengths, strict=True):
        valid, padding = np.split(row, [length], front_end.out_time_axis)
        assert_close(valid, front_end.alone(item), deployed_dtype)
        assert not padding.any()


@pytest.mark.parametrize("name", [name for name in IN_TIME if name != "wav2vec2-base"])
def test_a_stream_equals_the_whole_input(device, name, deployed_dtype):
    front_end = FRONT_ENDS[name]
    length = 5 * front_end.lengths[0]  # past WeSpeaker's context, so that history is dropped
    item = front_end.item(length)
    cuts = [1, 1, 3, length // 3, length // 3 + 1, 2 * length // 3, length - 9]
    with dw.Runtime(device, tune="heuristic") as runtime:
        stream = front_end.load(runtime, deployed_dtype).stream()
        pushed = [stream.push(chunk) for chunk in np.split(item, cuts, front_end.time_axis)]
        found = np.concatenate([*pushed, stream.flush()], front_end.out_time_axis)
    assert sum(each.size for each in pushed) > found.size / 2
    assert_close(found, front_end.alone(item), deployed_dtype)


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_windows_equal_the_whole_input(device, name, deployed_dtype):
    front_end = FRONT_ENDS[name]
    x = np.stack([front_end.item(10 * front_end.lengths[0], seed) for seed in range(2)])
    x[1] = 3 * x[1] + 1  # so that statistics shared between the items would show
    with dw.Runtime(device, arena_limit=1) as runtime, pytest.raises(dw.LimitError) as raised:
        front_end.load(runtime, deployed_dtype)(x)
    least = re.search(r"needs an arena of (.*?),", str(raised.value)).group(1)
    limit = 2 * settings.parse_size("the least arena", least)
    with dw.Runtime(device, arena_limit=limit, tune="heuristic") as runtime:
        y, stats = front_end.load(runtime, deployed_dtype)(x), runtime.stats()
    assert stats.arena_bytes <= limit
    assert stats.plan_hits + stats.plan_misses > len(x)  # each window looks its plan up
    for item, found in zip(x, y, strict=True):
        assert_close(found, front_end.alone(item), deployed_dtype)
