# The expert for strong, blurred reflections that were added to the encoded values.
_base_: _expert.yml
name: starter_ceil
# The data loader's blends of BSDS500, without color jitter, give a higher PSNR on CEILNet than `blend_ceil`.
sets:
  ceil: {names: [bsds500], synthesis: ceil}
datasets:
  train: {mix: {ceil: 1}, on_device: false, colour_jitter: 0}
train: {optim_g: {lr: 5e-4}}
