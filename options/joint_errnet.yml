# The recipe of the published ERRNet checkpoint: 60 epochs of 7,732 samples.
_base_: _base_/errnet.yml
name: joint_errnet
model_type: AdanecExpertModel

datasets:
  train:
    mix: {syn_ceil: 7, real89: 3}
    mix_steps: [[347940, {syn_ceil: 5, real89: 5}]]

train:
  total_iter: 463920
  lr_steps: [[231960, 0.5], [309280, 0.1], [347940, 0.5], [386600, 0.1]]
  gan: {start_iter: 154640}
