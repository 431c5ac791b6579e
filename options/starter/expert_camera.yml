# The expert for reflections that a camera recorded.
_base_: _expert.yml
name: starter_camera
sets: {clean: {domain: camera}}
datasets:
  train:
    mix: {real81: 4, rsir: 6, garden: 1, real81_transplant: 2, rsir_transplant: 2, clean: 1}
