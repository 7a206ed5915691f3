format: 1
description: wav2vec 2.0's feature encoder, with a group norm
params: {width: 512, normalize: true}
weights: hf:facebook/wav2vec2-base-960h
features: {type: waveform, normalize: $normalize}
input: {axes: [time]}
layers:
  - {type: conv1d, name: conv_layers.0.conv, out_channels: $width, kernel_size: 10, stride: 5, bias: false}
  - {type: group_norm, name: conv_layers.0.layer_norm, num_groups: $width, activation: gelu}
  - {type: conv1d, name: conv_layers.$index.conv, start: 1, repeat: 4, out_channels: $width, kernel_size: 3, stride: 2, bias: false, activation: gelu}
  - {type: conv1d, name: conv_layers.$index.conv, start: 5, repeat: 2, out_channels: $width, kernel_size: 2, stride: 2, bias: false, activation: gelu}
