# ERRNet's 20 further epochs, of 7,982 samples, which add the unaligned pairs.
_base_: _base_/errnet.yml
name: joint_errnet_unaligned
model_type: AdanecExpertModel
path: {pretrain_network_g: $joint, pretrain_network_d: $joint}

datasets:
  train:
    mix: {syn_ceil: 1, unaligned: 2, real89: 1}
