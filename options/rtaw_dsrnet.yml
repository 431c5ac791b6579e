# The router over frozen DSRNet experts, with domains drawn equally often.
_base_: _base_/dsrnet.yml
name: rtaw_dsrnet
model_type: AdanecRouterModel
router: {type: RTAW}

experts:
  syn_dsrnet: $output_root/experiments/expert_dsrnet_syn_dsrnet/models/final.safetensors
  real89: $output_root/experiments/expert_dsrnet_real89/models/final.safetensors
  nature200: $output_root/experiments/expert_dsrnet_nature200/models/final.safetensors

datasets:
  train:
    mix: {syn_dsrnet: 1, real89: 1, nature200: 1}
