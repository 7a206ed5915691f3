format: 1
description: Whisper base's convolutions and positions
extends: whisper-tiny
params: {width: 512}
weights: hf:openai/whisper-base
