"""Where weights come from, and how their keys are found."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import dnnwrap as dw
from tests.reference import wenet_checkpoint

NAME = "wenet-conv2d8"
ZIPFORMER = Path(__file__).parents[1] / "stored" / "zipformer.yaml"


@pytest.fixture
def state():
    return wenet_checkpoint(NAME, np.random.default_rng(0))


def load(weights, **options):
    return dw.load(NAME, weights, device="cpu", **options)


def assert_holds(model, state):
    expected = {k.removeprefix("encoder.").removeprefix("embed."): v for k, v in state.items()}
    assert model.state_dict().keys() == expected.keys()
    for key, values in model.state_dict().items():
        assert_array_equal(values, expected[key].astype(np.float32))


@pytest.mark.parametrize("form", ["mapping", "safetensors", "bfloat16", "npz", "folder"])
def test_a_whole_checkpoint_in_any_form(state, tmp_path, form):
    if form == "bfloat16":
        state = {key: values.astype(ml_dtypes.bfloat16) for key, values in state.items()}
    whole = state | {"decoder.conv.0.weight": np.ones(3), "steps": np.arange(2)}
    save_file(whole, tmp_path / "w.safetensors")
    source = {"mapping": whole, "folder": tmp_path}.get(form, str(tmp_path / "w.safetensors"))
    if form == "npz":
        np.savez(source := tmp_path / "w.npz", **whole)
    assert_holds(load(source), state)


def test_cmvn_is_optional_but_never_half_there_or_overlooked(state):
    assert_holds(load({k.removeprefix("encoder.embed."): v for k, v in state.items()}), state)
    del state["encoder.global_cmvn.mean"]
    with pytest.raises(dw.InputError, match=r"lack 'encoder\.global_cmvn\.mean'"):
        load(state)
    del state["encoder.global_cmvn.istd"]
    assert_holds(load(state), state)


def test_two_copies_need_a_prefix(state):
    both = {f"teacher.{key}": -values for key, values in state.items()}
    both |= {f"student.{key}": values for key, values in state.items()}
    with pytest.raises(dw.InputError, match=r"'student\.encoder\.embed\.', 'teacher\."):
        load(both)
    assert_holds(load(both, prefix="student.encoder.embed"), state)


def test_a_missing_or_misshapen_tensor_is_named(state):
    state["encoder.embed.linear.weights"] = state.pop("encoder.embed.linear.weight")
    with pytest.raises(dw.InputError, match=r"lack '\S+linear\.weight'.* '\S+linear\.weights'"):
        load(state)
    state["encoder.embed.linear.weight"] = np.ones((256, 9))
    with pytest.raises(dw.InputError, match=r"linear\.weight' has shape \(256, 9\).*\(256, 2304\)"):
        load(state)


def test_random_weights_are_seeded_and_never_a_default():
    assert_holds(load("random"), load("random").state_dict())
    with pytest.raises(dw.InputError, match="names no weights"):
        load(None)


def renamed(state, old, new):
    return {key.replace(old, new): values for key, values in state.items()}


def test_espnets_spelling_and_its_divisor(state):
    theirs = renamed(
        renamed(state, "embed.linear", "embed.out"), "encoder.global_cmvn", "normalize"
    )
    theirs["normalize.std"] = 1 / theirs.pop("normalize.istd").astype(np.float64)
    assert_holds(load({"model": theirs}), state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("linear", ["out", "out.0"])
@pytest.mark.parametrize("rate", [4, 6, 8])
def test_espnets_linear_at_any_rate(rate, linear):
    name = f"wenet-conv2d{rate}"
    state = wenet_checkpoint(name, np.random.default_rng(0), cmvn=False)
    theirs = renamed(state, f"embed.{'out.0' if rate == 4 else 'linear'}", f"embed.{linear}")
    theirs[f"encoder.embed.{'pos_enc' if linear == 'out' else 'out.1'}.pe"] = np.ones(1)
    assert_holds(dw.load(name, theirs, device="cpu"), state)


def test_a_missing_key_is_named_in_the_spelling_that_comes_nearest(state):
    theirs = renamed(state, "embed.linear", "embed.out")
    del theirs["encoder.embed.out.bias"]
    with pytest.raises(dw.InputError, match=r"lack 'encoder\.embed\.out\.bias'\. The nearest"):
        load(theirs)
    with pytest.raises(dw.InputError, match=r"The nearest keys there are 'xyz'\."):
        load({"xyz": np.ones(1)})


def test_a_cmvn_file_stands_in_for_the_checkpoints_own(state, tmp_path):
    path = tmp_path / "global_cmvn"
    path.write_text(f"[ {'8 ' * 80} 4\n {'32 ' * 80} 0 ]")  # mean 2, variance 8 - 4
    for weights in (state, "random"):
        found = load(weights, cmvn=path).state_dict()
        assert_array_equal(
            [found["global_cmvn.mean"], found["global_cmvn.istd"]], [[2] * 80, [0.5] * 80]
        )
    with pytest.raises(dw.InputError, match="has 80 bins, but layer 'global_cmvn' takes 40"):
        load("random", cmvn=path, params={"mels": 40})
    with pytest.raises(dw.InputError, match="has no normalize layer"):
        dw.load("whisper-tiny", "random", cmvn=path)


def small(name, weights="random", prefix=None, **params):
    return dw.load(name, weights, device="cpu", prefix=prefix, params={"width": 4, **params})


def test_the_first_of_a_conformers_blocks_is_the_default():
    own = small("conformer-conv").state_dict()
    whole = {
        f"module.encoder.encoders.{block}.conv_module.{key}": values + block
        for block in (10, 1, 0)
        for key, values in own.items()
    }
    for prefix, block in ((None, 0), ("encoders.10.conv_module", 10), ("1.conv_module", 1)):
        found = small("conformer-conv", whole, prefix).state_dict()
        assert_array_equal(found["norm.bias"], own["norm.bias"] + block)
    with pytest.raises(dw.InputError, match=r"lack 'encoders\.2\.conv_module\.pointwise"):
        small("conformer-conv", whole, "encoders.2.conv_module")


@pytest.mark.parametrize(
    ("name", "other", "tensor"),
    [
        ("wav2vec2-base", "wav2vec2-large", "conv_layers.0.conv.bias"),
        ("conformer-conv-causal", "conformer-conv", "norm.running_mean"),
    ],
)
def test_a_variant_that_holds_all_the_keys_is_refused(name, other, tensor):
    with pytest.raises(dw.InputError, match=f"hold '{tensor}', but .* another variant"):
        small(name, small(other).state_dict())


def test_layer_norms_without_a_bias_are_not_taken_for_a_group_norm():
    state = small("wav2vec2-large", bias=False).state_dict()
    with pytest.raises(dw.InputError, match=r"the model's 'conv_layers\.1' has no such layer"):
        small("wav2vec2-base", state)
    with pytest.raises(dw.InputError, match=r"lack 'conv_layers.*bias=True.*--param"):
        small("wav2vec2-large", state)


def test_further_layers_get_a_warning():
    with pytest.warns(UserWarning, match=r"hold 'layer3\.2\.conv1\.weight'") as caught:
        small("resnet18", small("resnet18", depth3=3).state_dict())
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"hold 'layer1\.0\.se\.fc1\.weight'"):
        small("resnet18", small("resnet18").state_dict() | {"layer1.0.se.fc1.weight": np.ones(1)})


def test_unused_weights_of_the_modelled_part_are_named():
    own = dw.load(ZIPFORMER, "random", device="cpu", trust_source=True).state_dict()
    convs = ("depthwise_conv", "pointwise_conv1", "pointwise_conv2")
    unused = [f"convnext.{conv}.{tensor}" for conv in convs for tensor in ("weight", "bias")]
    unused += ["out_norm.log_scale", "out_norm.bias"]
    whole = {"encoder_embed": own | dict.fromkeys(unused, np.ones(1)), "joiner.bias": np.ones(1)}
    with pytest.warns(UserWarning, match="does not use") as caught:
        dw.load(ZIPFORMER, whole, device="cpu", trust_source=True)
    assert set(str(caught[0].message).split("'")[1::2]) == {f"encoder_embed.{k}" for k in unused}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("whisper-tiny", ["layers.0.fc1.weight", "layer_norm.bias"]),
        ("whisper-base", ["blocks.0.mlp.0.weight", "ln_post.bias"]),
        ("resnet18", ["fc.weight", "bn1.num_batches_tracked"]),
        ("wespeaker-resnet34", ["seg_1.bias", "seg_bn_1.running_var", "projection.weight"]),
    ],
)
def test_what_a_model_stops_before_gets_no_warning(tmp_path, name, others):
    state = small(name).state_dict() | dict.fromkeys(others, np.ones(1))
    (tmp_path / "mine.yaml").write_text(f"format: 1\nextends: {name}\nstops_before: [head]")
    small(name, state)
    small(tmp_path / "mine.yaml", state | {"head.weight": np.ones(1)})


@pytest.mark.filterwarnings("error")
def test_statistics_and_copies_under_an_empty_prefix_are_not_unused(state, tmp_path):
    bare = {k.removeprefix("encoder.").removeprefix("embed."): v for k, v in state.items()}
    bare["global_cmvn.std"] = bare.pop("global_cmvn.istd")
    (tmp_path / "cmvn").write_text(f"[ {'8 ' * 80} 4\n {'32 ' * 80} 0 ]")
    load(bare, cmvn=tmp_path / "cmvn")
    load(bare | {"ema": bare}, prefix="")


def test_statistics_that_lie_apart_are_used_only_where_they_can_be_no_others(state):
    beside = renamed(state, "encoder.global", "frontend.global")
    assert_holds(load(beside, prefix="encoder.embed"), state)
    bare = {key: values for key, values in state.items() if "cmvn" not in key}
    for checkpoint, prefix in (
        (renamed(state, "encoder.global_cmvn", "tts.normalize"), None),
        ({"student": bare, "teacher": state}, "student"),
    ):
        with pytest.warns(UserWarning, match="mean' is not used"):
            assert_holds(load(checkpoint, prefix=prefix), bare)


def test_a_divisor_of_zero_is_refused(state):
    state["encoder.global_cmvn.std"] = 0 * state.pop("encoder.global_cmvn.istd")
    with pytest.raises(dw.InputError, match="std' holds a zero"):
        load(state)


@pytest.mark.parametrize("value", [7e4, -7e4])
def test_a_large_state_with_one_value_past_float16_changes_nothing(value):
    layer = dw.Linear(1024, 1024, dtype="float16", device="cpu")  # enough to be cast in threads
    state = {"weight": np.full((1024, 1024), -2, np.float32), "bias": np.ones(1024, np.float32)}
    layer.load_state_dict(state)
    state["weight"][0, :2] = np.nan, np.inf  # which are not the cast's doing
    state["bias"][:2] = np.nan, value
    with pytest.raises(dw.InputError, match=f"'bias' holds {value:g}, past the largest float16"):
        layer.load_state_dict(state)
    assert (layer.state_dict()["weight"] == -2).all()
