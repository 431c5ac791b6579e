# A router over the published DSRNet, DSIT and RDNet, and its test. Their names stand for their downloads.
# They belong to no domain, so the router learns from the error of their fusion alone.
stages:
  - _base_: _base_/sets.yml
    name: route_published
    model_type: AdanecRouterModel
    router: {type: LocalRouter}
    experts: {dsrnet: dsrnet, dsit: dsit, rdnet: rdnet}
    datasets:
      train:
        mix: {syn_dsrnet: 1, real89: 2, nature200: 2}
        crop: 384
        short_side: [384, 640]
        batch_size_per_gpu: 2
    train:
      total_iter: 10000
      leave_out: false
      ide_weight: 0
      loss: {type: DecibelLoss}
      optim_g: {lr: 1e-3}
      cosine: true
      bf16: false
  - _base_: [_base_/sets.yml, _base_/test_later.yml]
    name: test_published
    test: {model: $output_root/experiments/route_published/models/final.safetensors, joint: null}
