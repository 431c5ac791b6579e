# XReflection's recipe for DSIT: 100 epochs of 5,000 samples.
_base_: joint_dsit.yml
name: joint_dsit_xreflection
datasets:
  train: {short_side: [384, 640]}
train:
  total_iter: 500000
  loss: {reflection: difference}
