format: 1
description: WeSpeaker's ResNet-34, up to its pooling
extends: resnet18
weights: null
params: {mels: 80, width: 32, depth1: 3, depth2: 4, depth3: 6, depth4: 3, shortcut: shortcut, subtract_mean: true}
stops_before: [pool, seg_1, seg_bn_1, seg_2, projection]
features: {type: kaldi_fbank, window: hamming, subtract_mean: $subtract_mean, resampler: torchaudio}
input: {axes: [time, freq], freq: $mels, kernel_axes: [freq, time]}
blocks:
  trunk:
    layers:
      - {type: conv2d, name: conv1, out_channels: $width, kernel_size: 3, padding: 1, bias: false}
      - {type: batch_norm, name: bn1, activation: relu}
      - {type: stage, name: layer1, depth: $depth1, stride: 1}
      - {type: stage, name: layer2, depth: $depth2, channels: 2 * $width}
      - {type: stage, name: layer3, depth: $depth3, channels: 4 * $width}
      - {type: stage, name: layer4, depth: $depth4, channels: 8 * $width}
layers:
  - {type: trunk}
checkpoint_config:
  features:
    config.yaml/dataset_args:
      frontend: fbank
      resample_rate: 16000
      fbank_args.frame_length: 25
      fbank_args.frame_shift: 10
      cmvn_args.norm_mean: $subtract_mean
      cmvn_args.norm_var: false
      cmvn: {true, false: {subtract_mean: false}}
  layers:
    config.yaml:
      model:
        ResNet18: {depth1: 2, depth2: 2, depth3: 2, depth4: 2}
        ResNet34: {depth1: 3, depth2: 4, depth3: 6, depth4: 3}
        else:  # WeSpeaker's others have other tensors, which show
      model_args.feat_dim: $mels
