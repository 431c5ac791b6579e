# Everything for ERRNet, from random weights.
stages:
  - joint_errnet.yml
  - joint_errnet_unaligned.yml
  - _base_: adanec_errnet.yml
    test:
      others:
        joint_unaligned: $output_root/experiments/joint_errnet_unaligned/models/final.safetensors
