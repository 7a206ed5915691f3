format: 1
description: Whisper large-v3's convolutions and positions
extends: whisper-tiny
params: {mels: 128, width: 1280}
weights: hf:openai/whisper-large-v3
