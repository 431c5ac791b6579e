_base_: sets.yml
variables:
  backbone: ibcln
  joint: $output_root/experiments/joint_ibcln/models/final.safetensors
short_side: 256
network_g: {type: IBCLN}
network_d: {type: IBCLNDiscriminator}

sets:
  syn_zhang: {blur: [2, 5]}

datasets:
  # A crop of 256 from a short side of 366 is 70% of it.
  train: {crop: 256, short_side: [366, 366], stretch_synthetic: true, flip: false, batch_size_per_gpu: 2}

# Experts and the router: 20 epochs of 4,000 samples.
train:
  total_iter: 40000
  optim_g: &adam {lr: 2e-4, betas: [0.5, 0.999]}
  optim_d: *adam
  loss: {type: IBCLNLoss}
  gan: {type: least_squares}
