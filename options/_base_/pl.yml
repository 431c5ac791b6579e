# Ablation: one extractor with a linear head in place of the attention, under the full loss.
router: {type: LinearRouter}
