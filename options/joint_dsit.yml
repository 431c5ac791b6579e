# DSIT's recipe, setting II: 50 epochs of 5,000 samples.
_base_: _base_/dsit.yml
name: joint_dsit
model_type: AdanecExpertModel
network_g: {type: DSIT}
path: {pretrain_network_g: $data_root/swin_large_o365_finetune.pth}

datasets:
  train:
    mix: {syn_dsit: 6, real89: 2, nature200: 2}

train: {total_iter: 250000}
