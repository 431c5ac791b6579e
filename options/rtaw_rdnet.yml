# The router over frozen RDNet experts, with domains drawn equally often.
_base_: _base_/rdnet.yml
name: rtaw_rdnet
model_type: AdanecRouterModel
router: {type: RTAW}

experts:
  syn_rdnet: $output_root/experiments/expert_rdnet_syn_rdnet/models/final.safetensors
  real89: $output_root/experiments/expert_rdnet_real89/models/final.safetensors
  nature200: $output_root/experiments/expert_rdnet_nature200/models/final.safetensors

datasets:
  train:
    mix: {syn_rdnet: 1, real89: 1, nature200: 1}
