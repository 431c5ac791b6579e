# Everything for RAGNet, from random weights.
stages:
  - joint_ragnet.yml
  - adanec_ragnet.yml
