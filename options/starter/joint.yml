# The joint network, and the adapters of its prior.
_base_: _shared.yml
name: starter_joint
model_type: AdanecExpertModel

network_g:
  type: NetworkAverage
  networks:
    - type: PriorUNet
      widths: [48, 96, 160, 224]
      depths: [1, 2, 2, 0]
      priors: [&dinov2 {type: LoRAPrior, base: {type: DINOv2Prior, blocks: 12}, rank: 16}]
    - type: CompactUNet
      widths: [32, 56, 88, 112]
      priors: [{type: ConvNeXtPrior}, *dinov2]

datasets:
  train:
    mix:
      {physical: 5, sharp: 4, screen: 3, ceil: 1, clean: 1, real81_transplant: 2, rsir_transplant: 4,
       real81: 4, rsir: 7, garden: 1}

train:
  total_iter: 12000
  prior_adapters: true
  optim_g: {lr_groups: {prior_adapters: 3e-4}}
