# The router over frozen RAGNet experts, with domains drawn equally often.
_base_: _base_/ragnet.yml
name: rtaw_ragnet
model_type: AdanecRouterModel
router: {type: RTAW}

experts:
  syn_ceil: $output_root/experiments/expert_ragnet_syn_ceil/models/final.safetensors
  real89: $output_root/experiments/expert_ragnet_real89/models/final.safetensors

datasets:
  train:
    mix: {syn_ceil: 1, real89: 1}
