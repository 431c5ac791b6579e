# XReflection's recipe for RDNet: 40 epochs of 7,932 samples.
_base_: joint_rdnet.yml
name: joint_rdnet_xreflection
network_g: {toolbox: true}
datasets:
  train:
    short_side: [320, 576]
    mix: {syn_rdnet: 3}
train:
  total_iter: 158640
  loss: {toolbox: true}
  optim_g: {type: AdamW, lr: 2e-4, lr_groups: {focal*: 1e-4}}
