# The starter model: a joint network, three experts fine-tuned from it, their router, and a test.
# docs/model-card.md says what `data_root` holds.
stages:
  - starter/joint.yml
  - starter/expert_camera.yml
  - starter/expert_physical.yml
  - starter/expert_ceil.yml
  - starter/router.yml
  - starter/test.yml
