format: 1
description: The front-end of icefall's Zipformer
params: {mels: 80, width: 192}
prefix: encoder_embed
features: {type: icefall, channel: 0}
input: {axes: [time, freq], freq: $mels}
layers:
  - {type: conv2d, name: conv.0, out_channels: 8, kernel_size: 3, padding: [0, 1], activation: swoosh_r}
  - {type: conv2d, name: conv.4, out_channels: 32, kernel_size: 3, stride: 2, activation: swoosh_r}
  - {type: conv2d, name: conv.7, out_channels: 128, kernel_size: 3, stride: [1, 2], activation: swoosh_r}
  - type: residual
    name: convnext
    layers:
      - {type: conv2d, name: depthwise_conv, out_channels: 128, kernel_size: 7, padding: 3, groups: 128}
      - {type: conv2d, name: pointwise_conv1, out_channels: 384, kernel_size: 1, activation: swoosh_l}
      - {type: conv2d, name: pointwise_conv2, out_channels: 128, kernel_size: 1}
  - {type: flatten}
  - {type: linear, name: out, out_features: $width}
  - {type: bias_norm, name: out_norm}
