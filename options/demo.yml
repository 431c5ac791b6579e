# What `adanec demo` runs.
variables:
  backbone: demo
  joint: $output_root/experiments/start_demo/models/final.safetensors

stages:
  - &start
    _base_: _base_/demo.yml
    name: start_demo
    model_type: AdanecExpertModel
    datasets: &all_domains
      train:
        mix: {ceil: 1, green: 1, bronze: 1}
    train: {total_iter: 500, optim_g: {lr: 4e-3}}
  - {_base_: &expert [_base_/demo.yml, _base_/expert.yml], variables: {domain: ceil}}
  - {_base_: *expert, variables: {domain: green}}
  - {_base_: *expert, variables: {domain: bronze}}
  # The baseline gets as many further updates as the three experts together.
  - {<<: *start, name: joint_demo, path: {pretrain_network_g: $joint}, train: {total_iter: 900}}
  - _base_: _base_/demo.yml
    name: rtaw_demo
    model_type: AdanecRouterModel
    router: {type: RTAW, width: 8}
    experts:
      ceil: $output_root/experiments/expert_demo_ceil/models/final.safetensors
      green: $output_root/experiments/expert_demo_green/models/final.safetensors
      bronze: $output_root/experiments/expert_demo_bronze/models/final.safetensors
    datasets: *all_domains
    # DecibelLoss is about ten times the size of ERRNet's loss, so the IDE loss grows with it.
    train: {total_iter: 1200, ide_weight: 1, optim_g: {type: Adam}}
  - _base_: _base_/demo.yml
    name: demo
    model_type: AdanecTestModel
    datasets:
      test_unseen_ceil: &size {short_side: 96, resize: antialiased}
      test_unseen_green: *size
      test_unseen_bronze: *size
    test:
      model: $output_root/experiments/rtaw_demo/models/final.safetensors
      joint: $output_root/experiments/joint_demo/models/final.safetensors
      pictures: 2
