"""Model YAML: what it can say, and what a mistake in it gets."""

import re

import numpy as np
import pytest

import dnnwrap as dw
from tests.reference import WENET, WHISPER

NORMAL = """\
format: 1
params: {width: 4}
input: {axes: [time, freq], freq: 9}
layers:
  - type: conv2d
    name: conv
    out_channels: $width
    kernel_size: 3
  - {type: flatten}
  - {type: linear, name: out, out_features: 2}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(text, weights="random"):
        (tmp_path / "model.yaml").write_text(text, "utf-8")
        return dw.load(tmp_path / "model.yaml", weights, device="cpu")

    return loaded


def shapes(model):
    return {key: value.shape for key, value in model.state_dict().items() if "weight" in key}


def test_the_shipped_models():
    summaries = {summary.name: summary for summary in dw.list_models()}
    causal = {"nemo-dw-striding", "conformer-conv"}
    others = {"wav2vec2-base", "wav2vec2-large", "wespeaker-resnet34", "resnet18", "moonshine"}
    others |= {"wespeaker-resnet34-embedding", "ecapa-tdnn", "hifigan", "hifigan-v1", "zipformer"}
    others |= {f"{codec}-{half}" for codec in ("dac", "mimi") for half in ("encoder", "decoder")}
    assert set(summaries) == {*WENET, *WHISPER, *causal, *(f"{n}-causal" for n in causal), *others}
    assert summaries["wenet-conv2d6"].params == {"mels": 80, "width": 256}
    for name, (mels, _) in WHISPER.items():
        assert summaries[name].input == f"(batch, {mels}, time)"
        assert summaries[name].weights == f"hf:openai/{name}"


def test_input_channels_are_inferred(load):
    assert shapes(load(NORMAL)) == {"conv.weight": (4, 1, 3, 3), "out.weight": (2, 28)}


def test_a_variant_overrides_parameters_and_finds_files_beside_itself(load, tmp_path):
    (tmp_path / "base.yaml").write_text(NORMAL)
    variant = "format: 1\nextends: base.yaml\nparams: {width: 6}\nweights: my weights.npz\n"
    state = load(variant).state_dict()
    np.savez(tmp_path / "my weights.npz", **state)
    assert shapes(load(variant, weights=None)) == {
        "conv.weight": (6, 1, 3, 3),
        "out.weight": (2, 42),
    }
    with pytest.raises(dw.InputError, match="line 3: unknown key 'widht'"):
        load(variant.replace("width", "widht"))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "kernel_size",
            "kernal_size",
            "line 8: unknown key 'kernal_size'. Did you mean 'kernel_size'?",
        ),
        ("layers", "layer", "line 4: unknown key 'layer'. Did you mean 'layers'?"),
        ("- type: conv2d", "- typ: conv2d", "line 5: unknown key 'typ'. Did you mean 'type'?"),
        ("name: conv", "name: conv\n    name: c", "line 7: duplicate key 'name', first on line 6"),
        ("conv2d", "conv3d", "line 5: unknown layer type 'conv3d'"),
        ("$width", "$with", "line 7: unknown parameter 'with'. Did you mean 'width'?"),
        ("$width", "$Width", "unknown parameter 'Width'"),
        ("format: ", "format:\xa0", "line 1 holds a no-break space"),
        ("    kernel_size: 3\n", "", "line 5: the key 'kernel_size' is missing"),
        ("kernel_size: 3", "kernel_size: 3.5", "line 5: layer 'conv': Conv2d: kernel_size must be"),
        ("kernel_size: 3", "kernel_size: 11", "it receives 9 frequencies, but its kernel needs 11"),
        ("  - {type: flatten}\n", "", "Put a flatten first"),
        ("name: out", "name: conv", "line 10: two layers are named 'conv'"),
        ("[time, freq]", "[freq, width]", "line 3: axes must be one of [time, freq]"),
        (", freq: 9", "", "the key 'freq' is missing"),
        ("format: 1", "format: 2", "this dnnwrap reads format 1"),
        ("format: 1", "format: 1\nextends: model.yaml", "extends itself"),
        ("width: 4", "width: !!python/object/apply:os.getcwd []", "is not supported"),
        ("width: 4", "width: &a [*a]", "nested deeper than the limit"),
        ("width: 4", "width: 2000000000", "weights, over the limit"),
        ("{width: 4}", "{width: 4", "not valid YAML"),
        ("    name", "\tname", "line 6 is indented with a tab"),
        ("format: 1", "```yaml\nformat: 1", "line 1 is a Markdown fence"),
        ("format: 1", "<!DOCTYPE html>\nformat: 1", "line 1 is HTML"),
        ("format: 1", 'format: 1\nweights: "C:\\Users\\w.pt"', "line 2 has a backslash"),
        ("format: 1", "format: 1\0", "it holds control characters"),
        ("kernel_size: 3", "kernel_size: (3, 3)", "Write a pair as [3, 3]"),
        ("out_features: 2", "out_features: 1,024", "line 10: unknown key '024'. A comma ends"),
        ("out_features: 2", "out_features:2", "Put a space after the colon"),
        ("name: conv", "name: 1.10", "not 1.1. Put it in quotes"),
        ("{type: flatten}", "{<<: {type: flatten}}", "line 9: merge keys (<<) are not supported"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, words):
    with pytest.raises(dw.InputError, match=re.escape(words)) as raised:
        load(NORMAL.replace(old, new))
    assert "model.yaml" in str(raised.value)


@pytest.mark.parametrize(("given", "meant"), [("wisper-tiny", "whisper-tiny"), ("wenet", "wenet-")])
def test_a_misspelt_model_name(given, meant):
    with pytest.raises(dw.InputError, match=f"Did you mean '{meant}"):
        dw.load(given)
