format: 1
description: WeSpeaker's ResNet-34, to its speaker embedding
extends: wespeaker-resnet34
params: {embedding: 256, eps: 1.0e-7}  # pyannote adds nothing under the root
layers:
  - {type: trunk}
  - {type: flatten}
  - {type: stats_pool, name: pool, correction: 1, eps: $eps}
  - {type: linear, name: seg_1, out_features: $embedding}
checkpoint_config:
  layers:
    config.yaml:
      model:
        ResNet18: {depth1: 2, depth2: 2, depth3: 2, depth4: 2}
        ResNet34: {depth1: 3, depth2: 4, depth3: 6, depth4: 3}
        else:  # WeSpeaker's others have other tensors, which show
      model_args.feat_dim: $mels
      model_args.embed_dim: $embedding
      model_args.pooling_func: TSTP
      model_args.two_emb_layer: false
