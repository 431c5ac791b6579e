# Everything for RDNet, from its pretrained parts.
stages:
  - joint_rdnet.yml
  - adanec_rdnet.yml
