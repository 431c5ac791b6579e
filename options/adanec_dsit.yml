# Experts, router and test, from a joint DSIT. The published one: --force_yml variables:joint=dsit
stages:
  - {_base_: expert_dsit.yml, variables: {domain: syn_dsit}}
  - {_base_: expert_dsit.yml, variables: {domain: real89}}
  - {_base_: expert_dsit.yml, variables: {domain: nature200}}
  - rtaw_dsit.yml
  - test_dsit.yml
