format: 1
description: DAC's encoder, up to its quantizer
params: {width: 64, latent: 1024, strides: [2, 4, 5, 8], rate: 24000}
weights: hf:descript/dac_24khz
prefix: encoder
features: {type: waveform, normalize: false, sample_rate: $rate, multiple: product($strides)}
input: {axes: [time]}
blocks:
  unit:
    params: {channels: 1, dilation: 1}
    layers:
      - type: residual
        layers:
          - {type: snake, name: snake1}
          - {type: conv1d, name: conv1, out_channels: $channels, kernel_size: 7, dilation: $dilation, padding: same}
          - {type: snake, name: snake2}
          - {type: conv1d, name: conv2, out_channels: $channels, kernel_size: 1}
  units:
    params: {channels: 1}
    layers:
      - {type: unit, name: res_unit$index, repeat: 3, start: 1, channels: $channels, dilation: 3 ** ($index - 1)}
  stage:
    params: {channels: 1, stride: 1}
    layers:
      - {type: units, channels: $channels}
      - {type: snake, name: snake1}
      - {type: conv1d, name: conv1, out_channels: 2 * $channels, kernel_size: 2 * $stride, stride: $stride, padding: ($stride + 1) // 2}
layers:
  - {type: conv1d, name: conv1, out_channels: $width, kernel_size: 7, padding: 3}
  - {type: stage, name: block.$index, repeat: len($strides), channels: $width * 2 ** $index, stride: "$strides[$index]"}
  - {type: snake, name: snake1}
  - {type: conv1d, name: conv2, out_channels: $latent, kernel_size: 3, padding: 1}
checkpoint_config:
  features:
    config.json: {sampling_rate: $rate}
  layers:
    config.json:
      encoder_hidden_size: $width
      hidden_size: $latent
      downsampling_ratios: $strides
