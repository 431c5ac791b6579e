name: router
model_type: AdanecRouterModel
manual_seed: 0
num_gpu: auto
data_root: datasets
output_root: .
packed_root: null
variables: {}
vgg: null
priors: {}
short_side: null
sets:
  a:
    root:
    - pairs.lmdb
    layout: []
    names: null
    exclude: null
    split:
    - 0.0
    - 1.0
    origin: ''
    domain: null
    aligned: true
    synthesis: null
    reflections: null
    blur: null
    glass: null
    clear_share: 0.2
    centre_crop: null
    repeat: 1
  b:
    root:
    - pairs.lmdb
    layout: []
    names: null
    exclude: null
    split:
    - 0.0
    - 1.0
    origin: ''
    domain: null
    aligned: true
    synthesis: camera
    reflections: null
    blur: null
    glass: null
    clear_share: 0.2
    centre_crop: null
    repeat: 1
datasets:
  train:
    mix:
      a: 1
      b: 1
    mix_steps: []
    split:
    - 0.0
    - 1.0
    crop: 32
    short_side:
    - 32
    - 40
    stretch_synthetic: false
    flip: true
    turn: false
    colour_jitter: 0.0
    views: null
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0
network_g: null
network_d: null
router:
  type: LinearRouter
  width: 1
experts:
- experts.safetensors
path:
  pretrain_network_g: null
  pretrain_expert: null
  pretrain_network_d: null
  resume_state: null
train:
  total_iter: 2
  loss:
    type: PixelLoss
  accumulate: 1
  ema_decay: 0.0
  gan: null
  optim_g:
    type: Adam
    lr: 0.02
    lr_groups: {}
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.0
    clip_norm: null
  optim_d:
    type: Adam
    lr: 0.0001
    lr_groups: {}
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.0
    clip_norm: null
  lr_steps: []
  warmup_iter: -1
  cosine: false
  ide_weight: 0.1
  restoration: true
  leave_out: false
  store: null
  bf16: true
  compile: 'off'
  bad_steps: 10
val:
  val_freq: 5000
  metric: psnr
  save_img: false
test: null
logger:
  print_freq: 100
  save_checkpoint_freq: 1000
  keep_checkpoints: 3
  use_tb_logger: false
  wandb: null
