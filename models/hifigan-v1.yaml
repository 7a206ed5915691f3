format: 1
description: The original HiFi-GAN vocoder, V1
extends: hifigan
params: {strides: [8, 8, 2, 2], kernels: [16, 16, 4, 4], standardize: 0, upsampler: ups, rate: 22050, low: 0, high: 8000}
weights: null
features:
  type: mel
  sample_rate: $rate
  fft_size: $fft_size
  window_size: $window_size
  hop: $hop
  low: $low
  high: $high
  edges: hifigan
  log: ln
  floor: 1.0e-5
  eps: 1.0e-9
checkpoint_config:
  features:
    config.json:
      n_fft: $fft_size
      win_size: $window_size
      hop_size: $hop
      fmin: $low
      fmax: {null: {high: null}, else: $high}
  layers:
    config.json:
      num_mels: $mels
      resblock: "1"
