# The expert for `$domain`.
_base_: _shared.yml
name: loo_expert_$domain
model_type: AdanecExpertModel
path: {pretrain_network_g: $start}
datasets: {train: {mix: {$domain: 1}}}
train: {total_iter: 300}
