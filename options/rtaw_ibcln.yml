# The router over frozen IBCLN experts, with domains drawn equally often.
_base_: _base_/ibcln.yml
name: rtaw_ibcln
model_type: AdanecRouterModel
router: {type: RTAW}

experts:
  syn_zhang: $output_root/experiments/expert_ibcln_syn_zhang/models/final.safetensors
  real89: $output_root/experiments/expert_ibcln_real89/models/final.safetensors
  nature200: $output_root/experiments/expert_ibcln_nature200/models/final.safetensors

datasets:
  train:
    mix: {syn_zhang: 1, real89: 1, nature200: 1}
