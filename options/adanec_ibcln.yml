# Experts, router and test, from a joint IBCLN. Name yours: --force_yml variables:joint=FILE
stages:
  - {_base_: expert_ibcln.yml, variables: {domain: syn_zhang}}
  - {_base_: expert_ibcln.yml, variables: {domain: real89}}
  - {_base_: expert_ibcln.yml, variables: {domain: nature200}}
  - rtaw_ibcln.yml
  - test_ibcln.yml
