"""Parameters, repeats, blocks and residuals in a model's file."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw

NORMAL = """\
format: 1
params: {width: 4, depth: 2}
input: {axes: [time, channels], channels: $width}
blocks:
  unit:
    params: {size: 3, outputs: $width}
    layers:
      - type: residual
        layers:
          - {type: pad, padding: [$size - 1, 0]}
          - {type: conv1d, name: conv, out_channels: 2 * $outputs, kernel_size: $size, bias: false}
          - {type: glu}
        projection:
          - {type: linear, name: skip, out_features: $outputs, bias: false}
layers:
  - {type: unit, name: units.$index, repeat: $depth, start: 1, size: 2 * $index + 1}
  - {type: unit, name: last, outputs: ($width + 2) // 2}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(text, weights="random", **params):
        (tmp_path / "model.yaml").write_text(text)
        return dw.load(tmp_path / "model.yaml", weights, device="cpu", params=params)

    return loaded


def shapes(model):
    return {key: value.shape for key, value in model.state_dict().items()}


def test_blocks_are_written_out_under_their_names(load):
    assert shapes(load(NORMAL)) == {
        "units.1.conv.weight": (8, 4, 3),
        "units.2.conv.weight": (8, 4, 5),
        "last.conv.weight": (6, 4, 3),
        "last.skip.weight": (3, 4),
    }
    assert shapes(load(NORMAL, width=np.int64(2), depth=0)) == {"last.conv.weight": (4, 2, 3)}
    always = NORMAL.replace("projection", "shortcut")
    assert "last.skip.weight" in shapes(load(always, width=2, depth=0))


def test_a_variant_replaces_one_block_and_keeps_the_layers(load, tmp_path):
    (tmp_path / "base.yaml").write_text(NORMAL.replace(", size: 2 * $index + 1", ""))
    unit = "{params: {outputs: 1}, layers: [{type: layer_norm, name: n, bias: false}]}"
    model = load(f"format: 1\nextends: base.yaml\nblocks: {{unit: {unit}}}", depth=1)
    assert shapes(model) == {"units.1.n.weight": (4,), "last.n.weight": (4,)}


def test_a_block_may_take_the_name_of_a_type_that_a_release_could_add(load):
    assert shapes(
        load(NORMAL.replace("unit:", "flatten:").replace("e: unit,", "e: flatten,"))
    ) == shapes(load(NORMAL))


def test_kernels_stored_with_frequency_first(load):
    model = load(
        "format: 1\ninput: {axes: [time, freq], freq: 3, kernel_axes: [freq, time]}\nlayers:\n"
        "- {type: pad, padding: [0, [1, 0]]}\n"
        "- {type: conv2d, name: c, out_channels: 1, kernel_size: 2, stride: [2, 1], bias: false}",
        {"c.weight": np.float32([[[[1, 10], [100, 1000]]]])},
    )
    # The weight's rows are frequencies: 1 and 10 meet frequency 0, a frame ago and now.
    assert_array_equal(model(np.float32([[[1, 2, 9], [3, 4, 9]]])), [[[[2010], [4231]]]])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("outputs: (", "ouputs: (", "line 17: unknown key 'ouputs'. Did you mean 'outputs'?"),
        ("type: unit, name: last", "type: unti, name: last", "Did you mean 'unit'?"),
        ("type: unit, name: last", "type: Unit, name: last", "keeps its case"),
        ("units.$index", "units", "two layers are named 'units.conv'"),
        ("$size - 1", "$index - 1", "line 10: unknown parameter 'index'"),
        ("$size - 1", "$size / 2", "line 10: cannot compute '$size / 2'"),
        ("$size - 1", "$size // 0", "cannot compute"),
        ("$size - 1", "$size ** 99", "cannot compute"),
        ("$size - 1", "exit($size)", "cannot compute"),
        ("$size - 1", "$size" + " + 1" * 99, "longer than 256 characters"),
        ("width: 4", "width: 4, a-b: 1", "a parameter's name must be one word"),
        ("size: 3,", "name: 3,", "must be one word and not type or name"),
        ("repeat: $depth,", "", "line 16: start needs a repeat"),
        ("depth: 2", "depth: -1", "repeat must be an integer of at least 0"),
        ("depth: 2", "depth: 1000000000", "over 1000 layers"),
        ("{type: glu}", "{type: unit}", "Does one use itself?"),
        ("[$size - 1, 0]", "1", "its layers give n - 2, but its shortcut gives n"),
        ("2 * $outputs", "7", "line 12: layer 'glu 2': it receives 7 channels, but a GLU"),
        ("2 * $outputs", "2", "line 8: layer 'residual 0': its layers give 1 channels, but its"),
        ("        projection", "        shortcut: []\n        projection", "not both"),
        ("{type: glu}", "{type: positions, name: p, count: 9}", "must be the last layer"),
        ("{type: glu}", "{type: max_pool2d, kernel_size: 2}", "Use max_pool1d"),
        ("{type: glu}", "{type: group_norm, name: g, num_groups: 3}", "multiple of num_groups"),
        ("{type: glu}", "{type: layer_norm, name: g, eps: -1}", "eps must be a number from 0"),
    ],
)
def test_a_mistake_is_named(load, old, new, words):
    assert old in NORMAL
    with pytest.raises(dw.InputError, match=re.escape(words)):
        load(NORMAL.replace(old, new))


def test_a_given_parameter_must_exist_and_stays_a_value(load):
    with pytest.raises(dw.InputError, match=r"parameter 'widht'\. Did you mean 'width'"):
        load(NORMAL, widht=3)
    with pytest.raises(dw.InputError, match=r"not the text '\$width'"):
        load(NORMAL, depth="$width")
    with pytest.raises(dw.InputError, match="'width' must be an integer, not '1 \\+ 1'"):
        load(NORMAL.replace("channels: $width", "channels: 2 * $width"), width="1 + 1")


def test_nested_blocks_cannot_multiply_a_value(load):
    start = "format: 1\ninput: {axes: [time]}\nlayers: [{type: b}]\n"
    for growth, words in (("[$a, $a, $a, $a]", "more than 64 items"), ("$a * $a", "longer than")):
        with pytest.raises(dw.InputError, match=words):
            load(start + "blocks: {b: {params: {a: 9}, layers: [{type: b, a: " + growth + "}]}}")


def test_a_linear_works_on_each_pixel_of_an_image(load):
    model = load(
        "format: 1\ninput: {axes: [channels, height, width], channels: 2}\n"
        "layers: [{type: linear, name: mix, out_features: 1, bias: false}]",
        {"mix.weight": np.float32([[1, 10]])},
    )
    assert_array_equal(model(np.float32([[[[1, 2]], [[3, 4]]]])), [[[[31, 42]]]])


def test_a_padding_that_no_arena_could_hold_is_a_limit_error(load):
    pad = "{type: pad, padding: 500000}, {type: max_pool1d, kernel_size: 65536}"
    model = load(f"format: 1\ninput: {{axes: [time, channels], channels: 1000}}\nlayers: [{pad}]")
    with pytest.raises(dw.LimitError):
        model(np.ones((1, 5, 1000), np.float32))
