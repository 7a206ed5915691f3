format: 1
description: Mimi's convolutional decoder, from its transformer's output
extends: mimi-encoder
prefix: decoder
features: null
input: {axes: [time, channels], channels: $latent}
output: {sample_rate: $rate}
blocks:
  stage:
    params: {first: 0, channels: 1, stride: 1}
    layers:
      - {type: activation, activation: elu}
      - {type: conv_transpose1d, name: layers.$first.conv, out_channels: $channels, kernel_size: 2 * $stride, stride: $stride, padding: [0, $stride]}
      - {type: unit, repeat: $depth, number: $first + $index + 1, channels: $channels, dilation: $growth ** $index}
layers:
  - {type: causal, name: layers.0, channels: $width * 2 ** len($strides), kernel: $kernel}
  - type: stage
    repeat: len($strides)
    first: (2 + $depth) * $index + 2
    channels: $width * 2 ** (len($strides) - 1 - $index)
    stride: $strides[$index]
  - {type: head, channels: 1}
checkpoint_config:
  layers:
    config.json:
      num_filters: $width
      hidden_size: $latent
      upsampling_ratios: $strides
      kernel_size: $kernel
      last_kernel_size: $last_kernel
      residual_kernel_size: $unit_kernel
      num_residual_layers: $depth
      dilation_growth_rate: $growth
      compress: $compress
      pad_mode: {constant: {padding_mode: zeros}, replicate: {padding_mode: replicate}}
      audio_channels: 1
      use_causal_conv: true
      use_conv_shortcut: false
      trim_right_ratio: 1
      sampling_rate: $rate
