# Experts, router and test, from a joint DSRNet. The published one: --force_yml variables:joint=dsrnet
stages:
  - {_base_: expert_dsrnet.yml, variables: {domain: syn_dsrnet}}
  - {_base_: expert_dsrnet.yml, variables: {domain: real89}}
  - {_base_: expert_dsrnet.yml, variables: {domain: nature200}}
  - rtaw_dsrnet.yml
  - test_dsrnet.yml
