name: router
model_type: AdanecRouterModel
manual_seed: 0
num_gpu: auto
data_root: datasets
output_root: .
packed_root: null
variables: {}
vgg: null
short_side: null
sets:
  pairs:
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
    centre_crop: null
    repeat: 1
  ceil:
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
    synthesis: ceil
    reflections: null
    blur: null
    centre_crop: null
    repeat: 1
datasets:
  train:
    mix:
      pairs: 1
      ceil: 1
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
    colour_jitter: 0.0
    views: null
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0
  val_pairs:
    short_side: native
    resize: bicubic
    split:
    - 0.0
    - 1.0
    limit: null
network_g: null
network_d: null
router:
  type: LinearRouter
  width: 1
experts: experts.safetensors
path:
  pretrain_network_g: null
  resume_state: null
train:
  total_iter: 2
  loss:
    type: PixelLoss
  gan: null
  optim_g:
    type: Adam
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.0
    clip_norm: null
  optim_d:
    type: Adam
    lr: 0.0001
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
  val_freq: 2
  metric: psnr
  save_img: false
test: null
logger:
  print_freq: 100
  save_checkpoint_freq: 1000
  keep_checkpoints: 1
  use_tb_logger: false
  wandb: null
