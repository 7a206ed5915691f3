format: 1
description: Whisper medium's convolutions and positions
extends: whisper-tiny
params: {width: 1024}
weights: hf:openai/whisper-medium
