# Experts, router and test, from a joint RDNet. The published one: --force_yml variables:joint=rdnet
stages:
  - {_base_: expert_rdnet.yml, variables: {domain: syn_rdnet}}
  - {_base_: expert_rdnet.yml, variables: {domain: real89}}
  - {_base_: expert_rdnet.yml, variables: {domain: nature200}}
  - rtaw_rdnet.yml
  - test_rdnet.yml
