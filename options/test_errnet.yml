# The paper's main table for ERRNet.
_base_: [_base_/errnet.yml, _base_/test.yml]
