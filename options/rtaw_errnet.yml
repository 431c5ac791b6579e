# The router over frozen ERRNet experts, with domains drawn equally often.
_base_: _base_/errnet.yml
name: rtaw_errnet
model_type: AdanecRouterModel
router: {type: RTAW}

experts:
  syn_ceil: $output_root/experiments/expert_errnet_syn_ceil/models/final.safetensors
  unaligned: $output_root/experiments/expert_errnet_unaligned/models/final.safetensors
  real89: $output_root/experiments/expert_errnet_real89/models/final.safetensors

datasets:
  train:
    mix: {syn_ceil: 1, unaligned: 1, real89: 1}
