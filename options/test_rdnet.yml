# The main table for RDNet.
_base_: [_base_/rdnet.yml, _base_/test_later.yml]
