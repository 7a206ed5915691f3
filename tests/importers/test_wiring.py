"""Model files that name their tensors, and what is wrong with some."""

import re

import numpy as np
import pytest

import dnnwrap as dw

HEAD = "format: 1\ninput: {axes: [time, channels], channels: 4}\n"
CONV = "type: conv1d, name: c, out_channels: 4, kernel_size: 2"


@pytest.fixture
def load(tmp_path):
    def loaded(text):
        (tmp_path / "m.yaml").write_text(HEAD + text)
        return dw.load(tmp_path / "m.yaml", "random", device="cpu")

    return loaded


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"layers: [{{{CONV}, input: y, output: y}}]", "'y' is used before it is made"),
        (
            f"blocks: {{b: {{layers: [{{{CONV}, output: y}}]}}}}\n"
            "layers: [{type: b}, {type: add, inputs: [y]}]",
            "outside any block that has ended",
        ),
        (f"layers: [{{{CONV}, output: input}}]", "'input' already names a tensor"),
        (f"layers: [{{{CONV}}}, {{type: add, inputs: [input, previous]}}]", "another has n - 1"),
        (
            f"layers: [{{{CONV}, stride: 2}}, {{type: concat, inputs: [input, previous]}}]",
            "another has (n) // 2",
        ),
        (
            "layers: [{type: slice, channels: [0, 2]}, {type: add, inputs: [input, previous]}]",
            "4 channels, but another has 2",
        ),
        ("layers: [{type: slice, channels: [2, 5]}]", "has none from 2 to 5"),
        ("layers: [{type: split, outputs: [a, b, c]}]", "Give sizes"),
        ("layers: [{type: add}]", "needs inputs or branches"),
        ("layers: [{type: mean_pool}, {type: mean_pool}]", "no time to pool"),
        (f"layers: [{{type: mean_pool}}, {{{CONV}}}]", "its conv needs frames"),
        ("layers: [{type: std_pool, logits: input, correction: 1}]", "take no correction"),
        ("layers: [{type: mean_pool}]\noutput: {sample_rate: 8000}", "audio has time"),
        (f"layers: [{{{CONV}}}]\noutputs: [y]", "'y' is used before it is made"),
        ("layers: [{type: pad, mode: circular, padding: 1}]", "'circular' is not supported"),
        (
            "layers: [{type: conv_transpose1d, name: $index, repeat: 9, out_channels: 1, "
            "kernel_size: 4, stride: 4}]",
            "upsamples by 65536",
        ),
        ("params: {n: 9}\nlayers: [{type: crop, crop: $n ** 9 ** 9}]", "$n ** 9 ** 9"),
    ],
)
def test_a_bad_file(load, text, words):
    with pytest.raises(dw.InputError, match=r"m\.yaml.*" + re.escape(words)):
        load(text)


@pytest.mark.parametrize(
    ("layer", "length", "words"),
    [
        ("type: pad, padding: 3, mode: reflect", 3, "too short for its reflection, which needs 4"),
        ("type: pad, multiple: 16, mode: reflect", 8, "reflection, which needs 9"),
        ("type: std_pool, correction: 1", 1, "too short for its standard deviation, which needs 2"),
        ("type: crop, crop: [2, 1]", 3, "shorter than the crop; at least 4"),
    ],
)
def test_an_item_that_is_too_short(load, layer, length, words):
    model, x = load(f"layers: [{{{layer}}}]"), np.ones((1, length + 1, 4), np.float32)
    with pytest.raises(dw.InputError, match=words):
        model(x[:, :length])
    assert [y.size > 0 for y in model([x[0, :length], x[0]])] == [False, True]


def test_a_blocks_parameter_may_have_the_name_of_a_key_for_tensors(load):
    block = "{params: {output: 1}, layers: [{type: linear, name: l, out_features: $output}]}"
    model = load(f"blocks: {{b: {block}}}\nlayers: [{{type: b, output: 3}}]")
    assert model.state_dict()["l.weight"].shape == (3, 4)


@pytest.mark.parametrize(
    "keys",
    [
        ("weight_g", "weight_v"),
        ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ],
)
def test_weight_norm_is_folded(keys):
    conv = dw.ConvTranspose1d(2, 1, 2, bias=False, device="cpu")
    gain, direction = np.float32([[[10]], [[-1]]]), np.float32([[[3, 4]], [[0, 2]]])
    conv.load_state_dict(dict(zip(keys, (gain, direction), strict=True)))
    assert conv.state_dict()["weight"].tolist() == [[[6, 8]], [[0, -1]]]
    with pytest.raises(dw.InputError, match="direction of zeros"):
        conv.load_state_dict(dict(zip(keys, (gain, 0 * direction), strict=True)))
