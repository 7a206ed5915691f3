"""SpeechBrain's hyperparams.yaml, with its tags, its references and its defaults."""

from pathlib import Path

import numpy as np
import pytest

import dnnwrap as dw
from tests.networks import NARROW

SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
USUAL = """c: 32
mean_var_norm: !new:speechbrain.processing.features.InputNormalization
    norm_type: sentence
    std_norm: False
embedding_model: !new:speechbrain.lobes.models.ECAPA_TDNN.ECAPA_TDNN
    channels: [!ref <c>, !ref <c>, 32, 32, 96]
    res2net_scale: 4
    attention_channels: 8
    se_channels: 8
    activation: !name:torch.nn.ReLU
"""


@pytest.fixture
def load(tmp_path):
    model = dw.load("ecapa-tdnn", "random", device="cpu", params=NARROW["ecapa-tdnn"])
    np.savez(tmp_path / "model.npz", **model.state_dict())

    def loaded(text):
        (tmp_path / "hyperparams.yaml").write_text(text)
        return dw.load("ecapa-tdnn", tmp_path / "model.npz", device="cpu")

    return loaded


def test_the_sizes_are_followed(load):
    assert dw.run(load(USUAL), SPEECH).shape == (192,)


def test_another_activation_is_refused(load):
    with pytest.raises(dw.InputError, match=r"activation to 'torch\.nn\.LeakyReLU'"):
        load(USUAL.replace("ReLU", "LeakyReLU"))


@pytest.mark.parametrize("line", ["std_norm: False", "norm_type: sentence"])
def test_a_default_that_changes_the_features_is_refused(load, line):
    model = load(USUAL.replace(line, ""))
    with pytest.raises(dw.InputError, match=rf"leaves mean_var_norm\.{line[:8]}\w* at its default"):
        dw.run(model, SPEECH)
