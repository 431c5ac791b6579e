# One fold: it trains on the collections `$a`, `$b` and `$c`, and tests on `$unseen`.
stages:
  # The joint network has as many updates as its three experts together.
  - _base_: _shared.yml
    name: loo_joint_without_$unseen
    model_type: AdanecExpertModel
    path: {pretrain_network_g: $start}
    datasets: &seen {train: {mix: {$a: 1, $b: 1, $c: 1}}}
    train: {total_iter: 900}
  - &router
    _base_: _shared.yml
    name: loo_rtaw_without_$unseen
    model_type: AdanecRouterModel
    router: {type: RTAW, width: 16}
    experts:
      $a: $output_root/experiments/loo_expert_$a/models/final.safetensors
      $b: $output_root/experiments/loo_expert_$b/models/final.safetensors
      $c: $output_root/experiments/loo_expert_$c/models/final.safetensors
    datasets: *seen
    # DecibelLoss is about ten times the size of ERRNet's loss, so the paper's IDE weight of 0.1 becomes 1.
    train: &training {total_iter: 900, ide_weight: 1, optim_g: {type: Adam, lr: 1e-3, weight_decay: 0}}
  - {<<: *router, name: loo_no_ide_without_$unseen, train: {<<: *training, ide_weight: 0}}
  - _base_: _shared.yml
    name: without_$unseen
    model_type: AdanecTestModel
    sets: {rsir: {root: $data_root/rsir, names: $options/lists/rsir_scenes.txt}}
    datasets: {test_$unseen: {short_side: 192, resize: antialiased}}
    test:
      model: $output_root/experiments/loo_rtaw_without_$unseen/models/final.safetensors
      joint: $output_root/experiments/loo_joint_without_$unseen/models/final.safetensors
      others:
        Synthetic only: $start
        OF without IDE: $output_root/experiments/loo_no_ide_without_$unseen/models/final.safetensors
      metrics: [psnr, ssim]
