# DSRNet's recipe, setting II: 120 epochs of 4,000 samples.
_base_: _base_/dsrnet.yml
name: joint_dsrnet
model_type: AdanecExpertModel
network_g: {type: DSRNet}

datasets:
  train:
    mix: {syn_dsrnet: 6, real89: 2, nature200: 2}

train: {total_iter: 480000}
