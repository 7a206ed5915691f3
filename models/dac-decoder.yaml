format: 1
description: DAC's decoder, from its quantizer's output
extends: dac-encoder
params: {width: 1536, strides: [8, 5, 4, 2]}
prefix: decoder
features: null
input: {axes: [time, channels], channels: $latent}
output: {sample_rate: $rate}
blocks:
  stage:
    params: {channels: 1, stride: 1}
    layers:
      - {type: snake, name: snake1}
      - {type: conv_transpose1d, name: conv_t1, out_channels: $channels, kernel_size: 2 * $stride, stride: $stride, padding: ($stride + 1) // 2}
      - {type: units, channels: $channels}
layers:
  - {type: conv1d, name: conv1, out_channels: $width, kernel_size: 7, padding: 3}
  - {type: stage, name: block.$index, repeat: len($strides), channels: $width // 2 ** ($index + 1), stride: "$strides[$index]"}
  - {type: snake, name: snake1}
  - {type: conv1d, name: conv2, out_channels: 1, kernel_size: 7, padding: 3, activation: tanh}
checkpoint_config:
  layers:
    config.json:
      decoder_hidden_size: $width
      hidden_size: $latent
      upsampling_ratios: $strides
      sampling_rate: $rate
