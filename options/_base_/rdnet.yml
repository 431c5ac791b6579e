_base_: sets.yml
variables:
  backbone: rdnet
  joint: $output_root/experiments/joint_rdnet/models/final.safetensors
short_side: 416

datasets:
  train: {crop: 320, short_side: [320, 640], turn: true, batch_size_per_gpu: 2}

# Experts and the router: 20 epochs of 7,932 samples.
train:
  total_iter: 79320
  loss: {type: RDNetLoss}
  bf16: false
