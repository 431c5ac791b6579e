_base_: sets.yml
variables:
  backbone: dsit
  joint: $output_root/experiments/joint_dsit/models/final.safetensors
short_side: 416

datasets:
  train: {crop: 384, short_side: [384, 768], turn: true, batch_size_per_gpu: 1}

# Experts and the router: 20 epochs of 5,000 samples.
train:
  total_iter: 100000
  loss: {type: DSRNetLoss, reflection: clipped}
  bf16: false
