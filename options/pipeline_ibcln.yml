# Everything for IBCLN, from random weights.
stages:
  - joint_ibcln.yml
  - adanec_ibcln.yml
