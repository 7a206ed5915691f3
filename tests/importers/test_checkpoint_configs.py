"""A checkpoint's own configuration sets a model's parameters, or is refused by name."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import dnnwrap as dw
from dnnwrap.pickling import fingerprint
from tests.checkpoint_files import tarred

pytestmark = pytest.mark.filterwarnings("error")

SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
NEMO = """\
sample_rate: 16000
labels: [=, <<, "\\0", !!python/tuple [a], .inf]
labels: []
preprocessor:
  _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
  sample_rate: ${model.sample_rate}
  normalize: NA
  window_size: 0.025
  features: 16
  n_fft: null
  dither: 1.0e-05
  log_zero_guard_value: 5.960464477539063e-08
encoder:
  feat_in: ${model.preprocessor.features}
  d_model: 6
  subsampling: dw_striding
  subsampling_conv_channels: -1
  causal_downsampling: true
"""
NEMO_PARAMS = {"mels": 16, "width": 6, "channels": 6}


def load(name, weights="random", **options):
    return dw.load(name, weights, device="cpu", **options)


def assert_same(model, other):
    assert fingerprint(model) == fingerprint(other)


@pytest.fixture
def folder(tmp_path):
    """Saves a model's random weights and some configuration files, and gives that model."""

    def saved(name, params, **files):
        model = load(name, params=params)
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        for stem, settings in files.items():
            file, _, suffix = stem.rpartition("_")
            dump = json.dumps if suffix == "json" else yaml.safe_dump
            (tmp_path / f"{file}.{suffix}").write_text(dump(settings))
        return model

    return saved


def nemo_file(tmp_path, config, mode="w"):
    model = load("nemo-dw-striding-causal", params=NEMO_PARAMS)
    np.savez(tmp_path / "w.npz", **model.state_dict())
    members = {
        "./model_config.yaml": config.encode(),
        "./model_weights.ckpt": (tmp_path / "w.npz").read_bytes(),
    }
    (tmp_path / "a.nemo").write_bytes(tarred(members, mode))
    return model, tmp_path / "a.nemo"


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_nemo_file_sets_sizes_padding_and_normalization(tmp_path, mode):
    (tmp_path / "config.json").write_text('{"subsampling_factor": 4}')  # not the archive's
    expected, path = nemo_file(tmp_path, NEMO.replace("[]", str(["a"] * 120_000)), mode)
    assert_same(load("nemo-dw-striding", path), expected)


def test_normalize_na_leaves_the_log_of_silence(tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(1600), 16000)
    model = load("nemo-dw-striding", nemo_file(tmp_path, NEMO)[1])
    # ln(0 + 2^-24). Normalized, it would be 0.
    assert_allclose(dw.read_input(model, tmp_path / "silence.wav"), -24 * np.log(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dw_striding", "striding", "encoder.subsampling to 'striding', .* only 'dw_striding'"),
        ("d_model: 6", "d_model: ${width}", r"encoder.d_model to '\$\{width\}'"),
        ("d_model: 6", "d_model: {a: 1}", "encoder.d_model to .* cannot be the model's width"),
        ("d_model: 6", "d_model: [6", "cannot be parsed: .*line"),
        ("d_model: 6", "d_model: " + "[" * 40 + "]" * 40, "nested deeper"),
    ],
    ids=range(5),
)
def test_a_setting_of_the_layers_is_refused_by_name(tmp_path, old, new, words):
    with pytest.raises(dw.InputError, match=rf"model_config\.yaml in \S+a\.nemo .*{words}"):
        load("nemo-dw-striding", nemo_file(tmp_path, NEMO.replace(old, new))[1])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("normalize: NA", "normalize: all_features", "normalize to 'all_features'"),
        ("sample_rate: 16000", "sample_rate: 8000", "sample_rate to 8000, .* only 16000"),
        ("n_fft: null", "preemph: null", "preemph to null"),
    ],
)
def test_a_setting_of_the_features_refuses_audio_but_not_arrays(tmp_path, old, new, words):
    expected, path = nemo_file(tmp_path, NEMO.replace(old, new))
    model = pickle.loads(pickle.dumps(load("nemo-dw-striding", path)))
    x = np.ones((1, 20, 16), np.float32)
    assert_array_equal(model(x), expected(x))
    with pytest.raises(dw.InputError, match=rf"model_config\.yaml sets preprocessor\.{words}"):
        dw.run(model, SPEECH)


@pytest.mark.parametrize(
    ("name", "params", "files"),
    [
        (
            "wenet-conv2d6",
            {"width": 4, "mels": 40},
            {"train_yaml": {"input_dim": 40, "encoder_conf": {"output_size": 4}}},
        ),
        (
            "conformer-conv",
            {"width": 4, "kernel_size": 3, "norm": "layer_norm", "activation": "relu"},
            {
                "train_yaml": {
                    "encoder_conf": {
                        "output_size": 4,
                        "cnn_module_kernel": 3,
                        "cnn_module_norm": "layer_norm",
                        "activation_type": "relu",
                        "causal": False,
                    }
                }
            },
        ),
        (
            "wespeaker-resnet34",
            {"depth1": 2, "depth2": 2, "depth3": 2, "depth4": 2, "subtract_mean": False},
            {"config_yaml": {"model": "ResNet18", "dataset_args": {"cmvn": False}}},
        ),
        ("wespeaker-resnet34", {}, {"config_yaml": {"model": {"_target_": "another.Class"}}}),
        ("whisper-base", {"width": 4}, {"config_json": {"d_model": 4, "num_mel_bins": None}}),
    ],
)
def test_each_toolkits_folder(folder, tmp_path, name, params, files):
    expected = folder(name, params, **files)
    assert_same(load(name, tmp_path), expected)
    assert_same(load(name, tmp_path / "model.safetensors"), expected)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"feat_extract_norm": "layer"}, r"to 'layer', .* Load wav2vec2-large\."),
        ({"conv_stride": [4, 2, 2, 2, 2, 2, 2]}, r"to \[4, 2, 2, 2, 2, 2, 2\], .* only \[5, 2,"),
        ({"conv_dim": [4, 8]}, r"to \[4, 8\], but the model has one width"),
        ({"feat_extract_activation": "relu6"}, "to 'relu6'.*The choices are"),
    ],
)
def test_a_refusal_can_be_overruled(folder, tmp_path, settings, words):
    expected = folder("wav2vec2-base", {}, config_json=settings)
    with pytest.raises(dw.InputError, match=rf"config\.json sets {next(iter(settings))} {words}"):
        load("wav2vec2-base", tmp_path)
    assert_same(load("wav2vec2-base", tmp_path, checkpoint_config=False), expected)


def test_a_causal_conformer_is_not_taken_for_a_centred_one(folder, tmp_path):
    settings = {"encoder_conf": {"causal": True, "cnn_module_norm": "layer_norm"}}
    expected = folder("conformer-conv-causal", {}, train_yaml=settings)
    assert_same(load("conformer-conv-causal", tmp_path), expected)
    with pytest.raises(dw.InputError, match="Load conformer-conv-causal"):
        load("conformer-conv", tmp_path)


def test_the_users_parameters_win(folder, tmp_path):
    mine = {"activation": "tanh", "normalize": True}
    expected = folder(
        "wav2vec2-base",
        {"width": 4, **mine},
        config_json={"conv_dim": [4] * 7, "feat_extract_activation": "mish"},
        preprocessor_config_json={"do_normalize": False},
    )
    assert_same(load("wav2vec2-base", tmp_path, params=mine), expected)
    (tmp_path / "mine.yaml").write_text(f"format: 1\nextends: wav2vec2-base\nparams: {mine}")
    assert_same(load(tmp_path / "mine.yaml", tmp_path), expected)


def test_a_table_goes_with_what_it_describes(folder, tmp_path):
    path, head = tmp_path / "mine.yaml", "format: 1\nextends: wav2vec2-base\n"
    layers = "layers: [{type: conv1d, name: conv, out_channels: 2, kernel_size: 4}]\n"
    path.write_text(head + layers)
    folder(
        path, {}, config_json={"conv_kernel": [4]}, preprocessor_config_json={"sampling_rate": 1}
    )
    with pytest.raises(dw.InputError, match="sampling_rate"):
        dw.run(load(path, tmp_path), SPEECH)
    path.write_text(head + layers + "features: {type: waveform, channel: 0}")
    with pytest.raises(dw.InputError, match="sampling_rate"):
        dw.run(load(path, tmp_path), SPEECH)
    for rest in ("features: {type: waveform, normalize: false}", "checkpoint_config: null"):
        path.write_text(head + layers + rest)
        assert dw.run(load(path, tmp_path), SPEECH).shape[1] == 2


def test_espnets_own_front_end_is_refused(folder, tmp_path):
    folder("wenet-conv2d4", {})
    (tmp_path / "config.yaml").write_text("frontend: default")
    with pytest.raises(dw.InputError, match="sets frontend to 'default'"):
        dw.run(load("wenet-conv2d4", tmp_path), SPEECH)


def test_a_configuration_that_is_not_the_checkpoints(folder, tmp_path):
    expected, file = folder("whisper-tiny", {}), tmp_path / "model.safetensors"
    for text in ('{"lr": 0.1, "encoder": "whisper"}', "[1]"):
        (tmp_path / "config.json").write_text(text)
        assert_same(load("whisper-tiny", file), expected)
    for text, words in (('{"d_model": 8}', "d_model to 8, but the weights"), ("{", "be parsed")):
        (tmp_path / "config.json").write_text(text)
        with pytest.warns(UserWarning, match=words):
            assert_same(load("whisper-tiny", file), expected)
    with pytest.raises(dw.InputError, match=r"config\.json cannot be parsed"):
        load("whisper-tiny", tmp_path)  # a folder's is its own


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("{config.json: {}}", "unknown key 'config.json'"),
        ("{layers: {../config.json: {}}}", "must start with the name of a .json or .yaml file"),
        ("{layers: {config.json: {a: $widht}}}", "unknown parameter 'widht'"),
        ("{layers: {config.json: {a: {1: {widht: 2}}}}}", "unknown key 'widht'"),
    ],
)
def test_a_mistake_in_a_table_is_named_with_its_line(tmp_path, table, words):
    path = tmp_path / "mine.yaml"
    path.write_text(f"format: 1\nextends: whisper-tiny\ncheckpoint_config: {table}")
    with pytest.raises(dw.InputError, match=f"line 3: .*{words}"):
        load(path)


def test_the_command_line(folder, tmp_path):
    def run(*flags):
        command = ["run", "wav2vec2-base", SPEECH, "-o", tmp_path / "y.npy", "--weights", tmp_path]
        command = [sys.executable, "-m", "dnnwrap", *command, "--device", "cpu", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    folder("wav2vec2-base", {"width": 4}, config_json={"conv_stride": [1]})
    assert "--no-checkpoint-config" in run().stderr
    assert run("--no-checkpoint-config", "--param", "width=4").returncode == 0
