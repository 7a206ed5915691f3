format: 1
description: A stem and residual blocks of separable convolutions
params: {mels: 64, width: 128, depth: 3}
features: {type: nemo}
input: {axes: [channels, time], channels: $mels}
blocks:
  separable:
    params: {size: 3}
    layers:
      - type: residual
        activation: relu
        layers:
          - {type: conv1d, name: depthwise, out_channels: $width, groups: $width, kernel_size: $size, padding: same, bias: false}
          - {type: conv1d, name: pointwise, out_channels: $width, kernel_size: 1, bias: false}
          - {type: batch_norm, name: norm, eps: 1e-3}
layers:
  - {type: conv1d, name: stem.0, out_channels: $width, kernel_size: 11, stride: 2, padding: 5}
  - {type: batch_norm, name: stem.1, activation: relu}
  - {type: separable, name: blocks.$index, repeat: $depth, size: 13 + 2 * $index}
