# Everything for DSRNet, from its pretrained parts.
stages:
  - joint_dsrnet.yml
  - adanec_dsrnet.yml
