format: 1
description: SpeechBrain's ECAPA-TDNN, to its speaker embedding
params:
  mels: 80
  width: 1024
  scale: 8
  squeeze: 128
  attention: 128
  embedding: 192
  kernels: [5, 3, 3, 3, 1]
  dilations: [1, 2, 3, 4, 1]
weights: hf:speechbrain/spkrec-ecapa-voxceleb/embedding_model.ckpt
features: {type: speechbrain, resampler: torchaudio}
input: {axes: [time, channels], channels: $mels}
blocks:
  unit:
    params: {channels: $width, kernel: 1, dilation: 1}
    layers:
      - {type: conv1d, name: conv.conv, out_channels: $channels, kernel_size: $kernel, dilation: $dilation, padding: same, padding_mode: reflect, activation: relu}
      - {type: batch_norm, name: norm.norm}
  res2net:
    params: {kernel: 3, dilation: 1, part: $width // $scale}
    layers:
      - {type: slice, channels: [0, $part], output: joined}
      - {type: slice, input: input, channels: [$part, 2 * $part]}
      - {type: unit, name: blocks.0, channels: $part, kernel: $kernel, dilation: $dilation, output: y}
      - {type: concat, inputs: [joined, y], output: joined}
      - type: sequential
        repeat: $scale - 2
        start: 1
        layers:
          - {type: slice, input: input, channels: [($index + 1) * $part, ($index + 2) * $part]}
          - {type: add, inputs: [previous, y]}
          - {type: unit, name: blocks.$index, channels: $part, kernel: $kernel, dilation: $dilation, output: y}
          - {type: concat, inputs: [joined, y], output: joined}
  squeeze_excite:
    layers:
      - {type: mean_pool}
      - {type: conv1d, name: conv1.conv, out_channels: $squeeze, kernel_size: 1, activation: relu}
      - {type: conv1d, name: conv2.conv, out_channels: $width, kernel_size: 1, activation: sigmoid}
      - {type: multiply, inputs: [input, previous]}
layers:
  - {type: unit, name: blocks.0, kernel: "$kernels[0]", dilation: "$dilations[0]"}
  - type: residual
    name: blocks.$index
    repeat: 3
    start: 1
    output: block$index
    layers:
      - {type: unit, name: tdnn1}
      - {type: res2net, name: res2net_block, kernel: "$kernels[$index]", dilation: "$dilations[$index]"}
      - {type: unit, name: tdnn2}
      - {type: squeeze_excite, name: se_block}
  - {type: concat, inputs: [block1, block2, block3]}
  - {type: unit, name: mfa, channels: 3 * $width, kernel: "$kernels[4]", dilation: "$dilations[4]", output: frames}
  - {type: stats_pool, min_variance: 1.0e-12}
  - {type: concat, inputs: [frames, previous]}
  - {type: unit, name: asp.tdnn, channels: $attention}
  - {type: activation, activation: tanh}
  - {type: conv1d, name: asp.conv.conv, out_channels: 3 * $width, kernel_size: 1, output: logits}
  - {type: stats_pool, name: asp, input: frames, logits: logits, min_variance: 1.0e-12}
  - {type: batch_norm, name: asp_bn.norm}
  - {type: conv1d, name: fc.conv, out_channels: $embedding, kernel_size: 1}
checkpoint_config:
  features:
    hyperparams.yaml:
      compute_features.sample_rate: 16000
      compute_features.n_fft: 400
      compute_features.win_length: 25
      compute_features.hop_length: 10
      compute_features.f_min: 0
      compute_features.f_max: {null, 8000}
      compute_features.filter_shape: triangular
      compute_features.deltas: false
      compute_features.context: false
      mean_var_norm.norm_type: {sentence: , not set: That is global.}
      mean_var_norm.mean_norm: true
      mean_var_norm.std_norm: {false: , not set: That is true.}
  layers:
    hyperparams.yaml/embedding_model:
      input_size: $mels
      channels: [$width, null]
      kernel_sizes: $kernels
      dilations: $dilations
      res2net_scale: $scale
      se_channels: $squeeze
      attention_channels: $attention
      lin_neurons: $embedding
      global_context: true
      groups: [1, 1, 1, 1, 1]
      activation: torch.nn.ReLU
