# The main table for DSRNet.
_base_: [_base_/dsrnet.yml, _base_/test_later.yml]
