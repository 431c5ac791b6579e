# The router. Photos without a reflection are a domain of their own.
_base_: _shared.yml
name: starter
model_type: AdanecRouterModel

router:
  type: GateRouter
  default_mode: ni
  side_multiple: 32
  clean_logit: -1.5
  sharpness: 1.5
  priors: [{type: ConvNeXtPrior}, {type: LoRAPrior, base: {type: DINOv2Prior, blocks: 12}, rank: 16}]

experts:
  ceil: $output_root/experiments/starter_ceil/models/final.safetensors
  physical: $output_root/experiments/starter_physical/models/final.safetensors
  camera: $output_root/experiments/starter_camera/models/final.safetensors

datasets:
  train:
    mix: {physical: 6, sharp: 2, screen: 2, ceil: 2, clean: 12, real81: 2, rsir: 5, garden: 1}
    crop: 320
    short_side: [320, 320]

train:
  total_iter: 800
  leave_out: false
  restoration: false
  ide_weight: 1
  optim_g: {type: AdamW, lr: 2e-3}
  warmup_iter: 50
