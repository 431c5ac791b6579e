# IBCLN's recipe: 80 epochs of 4,000 samples, 30% of them real.
_base_: _base_/ibcln.yml
name: joint_ibcln
model_type: AdanecExpertModel

datasets:
  train:
    mix: {syn_zhang: 7, real89: 1, nature200: 2}

train: {total_iter: 160000}
