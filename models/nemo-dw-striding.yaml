format: 1
description: NeMo's depthwise subsampling by 8 (FastConformer, Parakeet)
params: {mels: 80, channels: 256, width: 512, padding: 1, normalize: true}
spellings:
  transformers: {conv: layers, out: linear}
features: {type: nemo, normalize: $normalize}
input: {axes: [time, freq], freq: $mels}
layers:
  - {type: conv2d, name: conv.0, out_channels: $channels, kernel_size: 3, stride: 2, padding: $padding, activation: relu}
  - {type: conv2d, name: conv.2, out_channels: $channels, kernel_size: 3, stride: 2, padding: $padding, groups: $channels}
  - {type: conv2d, name: conv.3, out_channels: $channels, kernel_size: 1, activation: relu}
  - {type: conv2d, name: conv.5, out_channels: $channels, kernel_size: 3, stride: 2, padding: $padding, groups: $channels}
  - {type: conv2d, name: conv.6, out_channels: $channels, kernel_size: 1, activation: relu}
  - {type: flatten}
  - {type: linear, name: out, out_features: $width}
