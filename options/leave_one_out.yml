# The paper's claim on four real collections, each left out in turn. docs/study.md has the results.
stages:
  - leave_one_out/start.yml
  # The folds share these experts.
  - {_base_: &expert leave_one_out/_expert.yml, variables: {domain: zhang}}
  - {_base_: *expert, variables: {domain: rsir}}
  - {_base_: *expert, variables: {domain: garden}}
  - {_base_: *expert, variables: {domain: dorm}}
  - {_base_: &fold leave_one_out/_fold.yml, variables: {unseen: zhang, a: rsir, b: garden, c: dorm}}
  - {_base_: *fold, variables: {unseen: rsir, a: zhang, b: garden, c: dorm}}
  - {_base_: *fold, variables: {unseen: garden, a: zhang, b: rsir, c: dorm}}
  - {_base_: *fold, variables: {unseen: dorm, a: zhang, b: rsir, c: garden}}
  - name: leave_one_out
    pool: [without_zhang, without_rsir, without_garden, without_dorm]
