# What every stage of starter.yml shares.
short_side: 320
variables: {held_out: $options/lists/starter_held_out.txt}

sets:
  # Synthetic pairs. The scenes and the reflections are ordinary photos and the ground truth of real pairs.
  physical: &photos
    root: $data_root
    layout: photos
    names:
      [bsds500, photos320, photos, real81/transmission_layer, rsir/train/transmission_layer,
       garden/transmission_layer]
    exclude: $held_out
    synthesis: blend_physical
    domain: physical
    origin: See docs/model-card.md.
  sharp: {<<: *photos, blur: [0.2, 1]}
  screen: {<<: *photos, synthesis: blend_screen}
  ceil: {<<: *photos, synthesis: blend_ceil, domain: ceil}
  clean: {<<: *photos, synthesis: keep_clean, domain: input}
  real81_transplant: &transplant
    <<: *photos
    synthesis: blend_transplant
    reflections: {root: $data_root/real81}
    domain: camera
  rsir_transplant: {<<: *transplant, reflections: {root: $data_root/rsir/train}}
  # Real pairs.
  real81: &pairs {root: $data_root/real81, synthesis: vary_reflection, domain: camera}
  rsir: {<<: *pairs, root: $data_root/rsir/train}
  garden: {<<: *pairs, root: $data_root/garden}
  # This recipe never trains on these. Settings are chosen on these.
  real10: {root: $data_root/real10}
  rsir_val: {root: $data_root/rsir/val}
  ceilnet: {root: $data_root/ceilnet50}
  dorm_day: {root: $data_root/dorm, exclude: $options/lists/dorm_night.txt}
  calibration: &held_out
    root: $data_root
    layout: photos
    names: $held_out
    split: [0.625, 1]
    synthesis: none
  # This recipe neither trains on these nor uses them for any choice.
  dorm_night: {root: $data_root/dorm, names: $options/lists/dorm_night.txt}
  held_out: {<<: *held_out, split: [0, 0.625]}

datasets:
  train:
    on_device: true
    crop: 256
    short_side: [256, 352]
    colour_jitter: 0.6
    batch_size_per_gpu: 32
  val_real10: &size {short_side: 320, resize: antialiased}
  val_rsir_val: *size
  val_dorm_day: *size
  val_ceilnet: *size
  val_calibration: {<<: *size, limit: 40}

train:
  loss: {type: DecibelLoss, floor: 2e-4, edges: 25}
  optim_g: {type: Muon, lr: 1.5e-3, betas: [0.9, 0.98], weight_decay: 0.1, clip_norm: 1}
  warmup_iter: 100
  cosine: true
  bf16: always

val: {val_freq: 4000}
logger: {print_freq: 200, save_checkpoint_freq: 1000, keep_checkpoints: 1, use_tb_logger: false}
