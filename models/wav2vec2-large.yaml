format: 1
description: wav2vec 2.0's feature encoder, with layer norms
params: {width: 512, bias: true, normalize: true}
features: {type: waveform, normalize: $normalize}
input: {axes: [time]}
blocks:
  conv_layer:
    params: {kernel_size: 3, stride: 2}
    layers:
      - {type: conv1d, name: conv, out_channels: $width, kernel_size: $kernel_size, stride: $stride, bias: $bias}
      - {type: layer_norm, name: layer_norm, activation: gelu}
layers:
  - {type: conv_layer, name: conv_layers.0, kernel_size: 10, stride: 5}
  - {type: conv_layer, name: conv_layers.$index, start: 1, repeat: 4}
  - {type: conv_layer, name: conv_layers.$index, start: 5, repeat: 2, kernel_size: 2}
