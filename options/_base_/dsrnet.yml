_base_: sets.yml
variables:
  backbone: dsrnet
  joint: $output_root/experiments/joint_dsrnet/models/final.safetensors
short_side: 416

datasets:
  train: {crop: 224, short_side: [224, 448], turn: true, batch_size_per_gpu: 1}

# Experts and the router: 20 epochs of 4,000 samples.
train:
  total_iter: 80000
  loss: {type: DSRNetLoss}
  bf16: false
