_base_: sets.yml
variables:
  backbone: ragnet
  joint: $output_root/experiments/joint_ragnet/models/final.safetensors
short_side: 300
network_g: {type: RAGNet}
network_d: {type: RAGNetDiscriminator}

datasets:
  train: {crop: 224, short_side: [224, 448], flip: false, batch_size_per_gpu: 1}

# Experts and the router: 20 epochs of 7,732 samples.
train:
  total_iter: 154640
  loss: {type: RAGNetLoss}
  gan: {type: plain, every: 2}
