format: 1
description: Moonshine's convolutions, up to its first transformer layer
params: {width: 288, normalize: false}
weights: hf:UsefulSensors/moonshine-tiny
stops_before: [layers, layer_norm, rotary_emb]
features: {type: waveform, normalize: $normalize}
input: {axes: [time]}
layers:
  - {type: conv1d, name: conv1, out_channels: $width, kernel_size: 127, stride: 64, bias: false, activation: tanh}
  - {type: group_norm, name: groupnorm, num_groups: 1}
  - {type: conv1d, name: conv2, out_channels: 2 * $width, kernel_size: 7, stride: 3, activation: gelu}
  - {type: conv1d, name: conv3, out_channels: $width, kernel_size: 3, stride: 2, activation: gelu}
checkpoint_config:
  features:
    preprocessor_config.json:
      do_normalize: $normalize
      sampling_rate: 16000
  layers:
    config.json:
      hidden_size: $width
