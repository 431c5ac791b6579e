# The expert for physically based blends.
_base_: _expert.yml
name: starter_physical
sets: {clean: {domain: physical}}
datasets:
  train:
    mix: {physical: 7, sharp: 4, screen: 4, clean: 1}
