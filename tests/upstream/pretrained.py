"""Whole pretrained models, split where their front-ends end."""

import copy

import torch
import transformers


class Whisper:
    def __init__(self):
        source = "openai/whisper-tiny"
        self.processor = transformers.WhisperProcessor.from_pretrained(source)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
        self.convolutions = copy.deepcopy(self.model.model.encoder).double()
        self.convolutions.layers = torch.nn.ModuleList()
        self.convolutions.layer_norm = torch.nn.Identity()

    def features(self, samples):
        return self.processor(samples, sampling_rate=16000, return_tensors="np").input_features

    @torch.no_grad()
    def front_end(self, features):
        return self.convolutions(torch.from_numpy(features).double()).last_hidden_state.numpy()

    def transcript(self, features):
        tokens = self.model.generate(torch.as_tensor(features), language="en", max_new_tokens=100)
        return self.processor.batch_decode(tokens, skip_special_tokens=True)[0]

    def transcript_after(self, front_end):
        def replace(block, arguments):
            return torch.from_numpy(front_end.astype("float32")), *arguments[1:]

        with self.model.model.encoder.layers[0].register_forward_pre_hook(replace):
            return self.transcript(torch.zeros(1, 80, 3000))


class Wav2Vec2:
    def __init__(self):
        source = "facebook/wav2vec2-base-960h"
        self.processor = transformers.Wav2Vec2Processor.from_pretrained(source)
        self.model = transformers.Wav2Vec2ForCTC.from_pretrained(source)
        self.convolutions = copy.deepcopy(self.model.wav2vec2.feature_extractor).double()

    def features(self, samples):
        return self.processor(samples, sampling_rate=16000, return_tensors="np").input_values

    @torch.no_grad()
    def front_end(self, features):
        return self.convolutions(torch.from_numpy(features).double()).mT.numpy()

    @torch.no_grad()
    def transcript(self, features):
        logits = self.model(torch.as_tensor(features)).logits
        return self.processor.batch_decode(logits.argmax(dim=-1))[0]

    def transcript_after(self, front_end):
        def replace(*_):
            return torch.from_numpy(front_end.astype("float32")).mT

        with self.model.wav2vec2.feature_extractor.register_forward_hook(replace):
            return self.transcript(torch.zeros(1, 400))


RECOGNIZERS = {"whisper-tiny": Whisper, "wav2vec2-base": Wav2Vec2}
