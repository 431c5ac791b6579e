# The network that every expert and every joint network starts from. It sees no real pair.
_base_: _shared.yml
name: loo_start
model_type: AdanecExpertModel
network_g: {type: CompactUNet, priors: [{type: TimmPrior, name: convnext_atto.d2_in1k}]}
datasets: {train: {mix: {physical: 2, screen: 1}}}
train: {total_iter: 3000, optim_g: {lr: 2e-3}, warmup_iter: 100}
