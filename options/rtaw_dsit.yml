# The router over frozen DSIT experts, with domains drawn equally often.
_base_: _base_/dsit.yml
name: rtaw_dsit
model_type: AdanecRouterModel
router: {type: RTAW}

experts:
  syn_dsit: $output_root/experiments/expert_dsit_syn_dsit/models/final.safetensors
  real89: $output_root/experiments/expert_dsit_real89/models/final.safetensors
  nature200: $output_root/experiments/expert_dsit_nature200/models/final.safetensors

datasets:
  train:
    mix: {syn_dsit: 1, real89: 1, nature200: 1}
