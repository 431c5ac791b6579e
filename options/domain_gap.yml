# Can a small classifier name a photo's set? Trained on 80% of each, scored on the rest.
_base_: _base_/sets.yml
name: domain_gap
model_type: AdanecClassifierModel
router: {type: LinearRouter}

datasets:
  train:
    mix: {syn_ceil: 1, unaligned: 1, real89: 1}
    split: [0, 0.8]
    batch_size_per_gpu: 16
  val_syn_ceil: &rest {short_side: 336, split: [0.8, 1]}
  val_unaligned: *rest
  val_real89: *rest

train: {total_iter: 5000, cosine: true}
