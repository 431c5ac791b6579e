# Any image-to-image network of BasicSR's registry can be a backbone: here RCAN, at scale 1.
_base_: _base_/sets.yml
name: joint_rcan
model_type: AdanecExpertModel
short_side: 256

network_g: {type: RCAN, num_in_ch: 3, num_out_ch: 3, num_group: 3, num_block: 4, upscale: 1, img_range: 1}

datasets:
  train:
    mix: {syn_ceil: 7, real89: 3}

train:
  total_iter: 100000
  loss: {type: PixelLoss}
