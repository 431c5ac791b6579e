# Everything for DSIT, from its pretrained parts.
stages:
  - joint_dsit.yml
  - adanec_dsit.yml
