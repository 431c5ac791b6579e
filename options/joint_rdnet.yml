# RDNet's recipe, as first published: 21 epochs of 7,932 samples.
_base_: _base_/rdnet.yml
name: joint_rdnet
model_type: AdanecExpertModel
network_g: {type: RDNet}
path: {pretrain_network_g: [$data_root/focal.pth, $data_root/cls_model.pth]}

datasets:
  train:
    mix: {syn_rdnet: 2, real89: 1, nature200: 1}

train: {total_iter: 83286}
