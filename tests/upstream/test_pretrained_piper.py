"""The decoder of a real Piper voice, against onnxruntime."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import dnnwrap as dw
from tests.onnx_files import session
from tests.reference import assert_close

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = ("ðə kwˈɪk bɹˈaʊn fˈɑːks", "həlˈoʊ")  # noqa: RUF001


def largest_part(path):
    """As the error names it."""
    with pytest.raises(
        dw.InputError, match=r"lacks these of its ops: .*RandomNormalLike"
    ) as caught:
        dw.load(path)
    _, latent, _, wave = shlex.split(str(caught.value).splitlines()[2], comments=True)
    return latent, wave


def spoken(path, latent, wave):
    """The voice's own latents and waves, for two phrases and with no noise."""
    model = onnx.load(path)
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(latent))
    voice, results = session(model.SerializeToString()), []
    table = json.loads(Path(f"{path}.json").read_bytes())["phoneme_id_map"]
    for text in PHONEMES:
        ids = np.array([table[each] for each in "_".join(f"^{text}$")]).T
        feeds = {"input": ids, "input_lengths": [ids.size], "scales": np.float32([0, 1, 0])}
        results.append([y[0] for y in voice.run([latent, wave], feeds)])
    return zip(*results, strict=True)


def check(decoder, latents, waves):
    assert_close(decoder(latents[0][None])[0], waves[0])

    frames = [each.shape[-1] for each in latents]
    batch = np.full((2, 192, max(frames)), np.nan, np.float32)
    for row, latent, count in zip(batch, latents, frames, strict=True):
        row[:, :count] = latent
    found, samples = decoder(batch, frames)
    for row, count, wave in zip(found, samples, waves, strict=True):
        assert_close(row[..., :count], wave)

    stream = decoder.stream()
    parts = [stream.push(chunk) for chunk in np.array_split(latents[0], 5, -1)]
    assert_close(np.concatenate([*parts, stream.flush()], -1), waves[0])


def test_the_part_that_the_error_suggests_is_the_decoder(runtime):
    path, _ = (hf_hub_download("rhasspy/piper-voices", n) for n in (VOICE, f"{VOICE}.json"))
    latent, wave = largest_part(path)
    check(
        dw.load(path, runtime=runtime, inputs=[latent], outputs=[wave]), *spoken(path, latent, wave)
    )
