format: 1
description: Whisper small's convolutions and positions
extends: whisper-tiny
params: {width: 768}
weights: hf:openai/whisper-small
