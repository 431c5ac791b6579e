# Experts, router and test, from a joint ERRNet. Name yours: --force_yml variables:joint=FILE
stages:
  - {_base_: expert_errnet.yml, variables: {domain: syn_ceil}}
  - {_base_: expert_errnet.yml, variables: {domain: unaligned}}
  - {_base_: expert_errnet.yml, variables: {domain: real89}}
  - rtaw_errnet.yml
  - test_errnet.yml
