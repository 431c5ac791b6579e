# Experts, router and test, from a joint RAGNet. Name yours: --force_yml variables:joint=FILE
stages:
  - {_base_: expert_ragnet.yml, variables: {domain: syn_ceil}}
  - {_base_: expert_ragnet.yml, variables: {domain: real89}}
  - rtaw_ragnet.yml
  - test_ragnet.yml
