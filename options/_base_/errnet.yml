_base_: sets.yml
variables:
  backbone: errnet
  joint: $output_root/experiments/joint_errnet/models/final.safetensors
short_side: 512
network_g: {type: ERRNet}
network_d: {type: ERRNetDiscriminator}

datasets:
  train: {crop: 224, short_side: [224, 448], batch_size_per_gpu: 1}

# The router's recipe: 20 epochs of 7,982 samples. Experts take the same.
train:
  total_iter: 159640
  lr_steps: [[39910, 0.5], [79820, 0.1]]
  loss: {type: ERRNetLoss}
  gan: {type: relativistic}
