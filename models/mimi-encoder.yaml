format: 1
description: Mimi's convolutional encoder, up to its transformer
params:
  width: 64
  latent: 512
  strides: [8, 6, 5, 4]  # the decoder's
  kernel: 7
  last_kernel: 3
  unit_kernel: 3
  depth: 1
  growth: 2
  compress: 2
  padding_mode: zeros
  rate: 24000
weights: hf:kyutai/mimi
prefix: encoder
features: {type: waveform, normalize: false, sample_rate: $rate}
input: {axes: [time]}
blocks:
  causal:
    params: {channels: 1, kernel: 1, stride: 1, dilation: 1}
    layers:
      - type: conv1d
        name: conv
        out_channels: $channels
        kernel_size: $kernel
        stride: $stride
        dilation: $dilation
        padding: [($kernel - 1) * $dilation + 1 - $stride, $stride - 1]  # up to a whole stride after
        padding_mode: $padding_mode
  unit:
    params: {number: 0, channels: 1, dilation: 1}
    layers:
      - type: residual
        name: layers.$number.block
        layers:
          - {type: activation, activation: elu}
          - {type: causal, name: 1, channels: $channels // $compress, kernel: $unit_kernel, dilation: $dilation}
          - {type: activation, activation: elu}
          - {type: causal, name: 3, channels: $channels}
  stage:
    params: {first: 0, last: 0, channels: 1, stride: 1}
    layers:
      - {type: unit, repeat: $depth, number: $first + $index, channels: $channels, dilation: $growth ** $index}
      - {type: activation, activation: elu}
      - {type: causal, name: layers.$last, channels: 2 * $channels, kernel: 2 * $stride, stride: $stride}
  head:
    params: {number: (2 + $depth) * len($strides) + 2, channels: 1}
    layers:
      - {type: activation, activation: elu}
      - {type: causal, name: layers.$number, channels: $channels, kernel: $last_kernel}
layers:
  - {type: causal, name: layers.0, channels: $width, kernel: $kernel}
  - type: stage
    repeat: len($strides)
    first: (2 + $depth) * $index + 1
    last: (2 + $depth) * ($index + 1)
    channels: $width * 2 ** $index
    stride: $strides[-1 - $index]
  - {type: head, channels: $latent}
checkpoint_config:
  features:
    config.json: {sampling_rate: $rate}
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
