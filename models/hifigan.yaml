format: 1
description: SpeechT5's HiFi-GAN vocoder
params:
  mels: 80
  width: 512
  strides: [4, 4, 4, 4]
  kernels: [8, 8, 8, 8]
  branch_kernels: [3, 7, 11]
  dilations: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]
  slope: 0.1
  standardize: 1
  upsampler: upsampler
  rate: 16000
  fft_size: 1024
  window_size: 1024
  hop: 256
  low: 80
  high: 7600
weights: hf:microsoft/speecht5_hifigan
stops_before: [mean, scale]  # which a checkpoint holds even where they are not used
features: {type: mel, sample_rate: $rate, fft_size: $fft_size, window_size: $window_size, hop: $hop, low: $low, high: $high}
input: {axes: [time, channels], channels: $mels}
output: {sample_rate: $rate}
blocks:
  branch:
    params: {number: 0, branch: 0, channels: 1}
    layers:
      - type: residual
        name: resblocks.$number
        repeat: len($dilations[$branch])
        layers:
          - {type: leaky_relu, negative_slope: $slope}
          - {type: conv1d, name: convs1.$index, out_channels: $channels, kernel_size: "$branch_kernels[$branch]", dilation: "$dilations[$branch][$index]", padding: same}
          - {type: leaky_relu, negative_slope: $slope}
          - {type: conv1d, name: convs2.$index, out_channels: $channels, kernel_size: "$branch_kernels[$branch]", padding: same}
  stage:
    params: {stage: 0, channels: 1, kernel: 1, stride: 1}
    layers:
      - {type: leaky_relu, negative_slope: $slope}
      - {type: conv_transpose1d, name: $upsampler.$stage, out_channels: $channels, kernel_size: $kernel, stride: $stride, padding: ($kernel - $stride) // 2}
      - type: average
        branches:
          - {type: branch, repeat: len($branch_kernels), number: $stage * len($branch_kernels) + $index, branch: $index, channels: $channels}
layers:
  - {type: standardize, repeat: $standardize}
  - {type: conv1d, name: conv_pre, out_channels: $width, kernel_size: 7, padding: 3}
  - {type: stage, repeat: len($strides), stage: $index, channels: $width // 2 ** ($index + 1), kernel: "$kernels[$index]", stride: "$strides[$index]"}
  - {type: activation, activation: leaky_relu}
  - {type: conv1d, name: conv_post, out_channels: 1, kernel_size: 7, padding: 3, activation: tanh}
checkpoint_config:
  layers:
    config.json:
      model_in_dim: $mels
      sampling_rate: $rate
      upsample_initial_channel: $width
      upsample_rates: $strides
      upsample_kernel_sizes: $kernels
      resblock_kernel_sizes: $branch_kernels
      resblock_dilation_sizes: $dilations
      leaky_relu_slope: $slope
      normalize_before: {true: {standardize: 1}, false: {standardize: 0}}
