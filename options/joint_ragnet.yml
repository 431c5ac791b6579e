# RAGNet's recipe: 150 epochs of 7,732 samples, 30% of them real.
_base_: _base_/ragnet.yml
name: joint_ragnet
model_type: AdanecExpertModel

datasets:
  train:
    mix: {syn_ceil: 7, real89: 3}

train: {total_iter: 1159800}
