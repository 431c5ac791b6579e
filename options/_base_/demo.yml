# A narrow ERRNet behind three kinds of glass. `adanec demo` puts scikit-image's photos in `data_root`.
# The reflections are strong: in minutes, ERRNet does not learn to redraw a photo well enough to improve a faint one.
short_side: 96
network_g: {type: ERRNet, width: 24, depth: 2, hypercolumn: []}

sets:
  ceil: &ceil {root: $data_root/seen, synthesis: ceil, origin: Run `adanec demo`.}
  green: &green {<<: *ceil, synthesis: screen, glass: [0.4, 0.75, 0.55]}
  bronze: &bronze {<<: *ceil, synthesis: screen, blur: [8, 16], glass: [0.8, 0.55, 0.3]}
  unseen_ceil: {<<: *ceil, root: $data_root/unseen, repeat: 4, domain: ceil}
  unseen_green: {<<: *green, root: $data_root/unseen, repeat: 4, domain: green}
  unseen_bronze: {<<: *bronze, root: $data_root/unseen, repeat: 4, domain: bronze}

datasets:
  train: {crop: 64, short_side: [64, 112], colour_jitter: 0.5, batch_size_per_gpu: 6, num_worker_per_gpu: 0}

train:
  total_iter: 300
  loss: {type: DecibelLoss}
  optim_g: {type: Muon, lr: 2e-3, clip_norm: 1}
  warmup_iter: 20
  cosine: true

logger: {print_freq: 300, save_checkpoint_freq: 300, use_tb_logger: false}
