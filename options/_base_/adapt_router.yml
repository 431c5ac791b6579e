# The router learns where the new domain lies. `$extended` has all the experts, and the old router inside the new.
_base_: adapt.yml
name: router
model_type: AdanecRouterModel
experts: $extended
path: {pretrain_network_g: $extended}

train:
  total_iter: 40
  restoration: false
  ide_weight: 1
  optim_g: {type: SGD, lr: 0.01}
