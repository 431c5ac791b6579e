# What the stages of `adanec adapt` share. It gives `$domain`, the directory `$pairs`, the models and the sizes.
sets:
  $domain: {root: $pairs, split: [0, 0.8]}
  without_glass: {root: $pairs, split: [0, 0.8], synthesis: none, domain: $domain}

datasets:
  train:
    mix: {$domain: 1}
    num_worker_per_gpu: 0

logger: {print_freq: 50, save_checkpoint_freq: 100, keep_checkpoints: 1, use_tb_logger: false}
