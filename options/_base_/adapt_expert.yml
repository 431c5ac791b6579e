# The new expert: the model's best on these pairs, fine-tuned.
_base_: adapt.yml
name: expert
model_type: AdanecExpertModel
path: {pretrain_network_g: $start}

# The router goes by a photo's looks, so this expert also gets such photos without glass, and must leave them.
datasets:
  train:
    mix: {$domain: 7, without_glass: 1}

train:
  total_iter: 200
  loss: {type: DecibelLoss}
  optim_g: {type: Muon, lr: 3e-4, betas: [0.9, 0.99], clip_norm: 1}
  warmup_iter: 20
  cosine: true
