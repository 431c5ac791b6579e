# One expert: the joint network, fine-tuned on the set `$domain`.
name: expert_${backbone}_$domain
model_type: AdanecExpertModel
path: {pretrain_network_g: $joint}
datasets:
  train:
    mix: {$domain: 1}
