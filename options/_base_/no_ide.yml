# Ablation: no in-domain expert loss.
train: {ide_weight: 0}
