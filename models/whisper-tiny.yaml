format: 1
description: Whisper tiny's convolutions and positions
params: {mels: 80, width: 384}
weights: hf:openai/whisper-tiny
spellings:
  openai: {embed_positions.weight: positional_embedding}
features: {type: whisper}
input: {axes: [channels, time], channels: $mels}
layers:
  - {type: conv1d, name: conv1, out_channels: $width, kernel_size: 3, padding: 1, activation: gelu}
  - {type: conv1d, name: conv2, out_channels: $width, kernel_size: 3, padding: 1, stride: 2, activation: gelu}
  - {type: positions, name: embed_positions, count: 1500}
