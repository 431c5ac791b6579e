# What every stage of leave_one_out.yml shares.
short_side: 192
variables: {start: $output_root/experiments/loo_start/models/final.safetensors}

sets:
  physical: &photos
    root: $data_root
    layout: photos
    names: [bsds500, photos320, photos]
    synthesis: blend_physical
    origin: &origin See docs/model-card.md.
  screen: {<<: *photos, synthesis: blend_screen}
  zhang: {root: $data_root/real81, origin: *origin}
  rsir: {root: $data_root/rsir/train, origin: *origin}
  garden: {root: $data_root/garden, origin: *origin}
  dorm: {root: $data_root/dorm, origin: *origin}

datasets:
  train: {on_device: true, crop: 128, short_side: [144, 224], colour_jitter: 0.4, batch_size_per_gpu: 6}

train:
  loss: {type: DecibelLoss}
  optim_g: {type: Muon, lr: 3e-4, weight_decay: 0.05, clip_norm: 1}
  warmup_iter: 20
  cosine: true

logger: {print_freq: 200, save_checkpoint_freq: 500, keep_checkpoints: 1, use_tb_logger: false}
