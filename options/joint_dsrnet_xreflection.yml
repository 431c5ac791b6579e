# XReflection's recipe for DSRNet: 80 epochs of 4,000 samples.
_base_: joint_dsrnet.yml
name: joint_dsrnet_xreflection
network_g: {split: true}
datasets:
  train: {batch_size_per_gpu: 2}
train:
  total_iter: 160000
  loss: {reflection: difference, toolbox: true}
