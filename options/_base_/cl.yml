# Ablation: one extractor, trained as a domain classifier by cross-entropy alone.
router: {type: LinearRouter}
train: {restoration: false, ide_weight: 1}
