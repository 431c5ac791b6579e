# An expert: the joint network, fine-tuned on one domain. The prior's adapters stay frozen, so the experts
# and the router share one run of the prior.
_base_: _shared.yml
model_type: AdanecExpertModel
path: {pretrain_network_g: $output_root/experiments/starter_joint/models/final.safetensors}
train: {total_iter: 300, optim_g: {lr: 1e-4}, warmup_iter: 20}
