# The paper's main table for IBCLN.
_base_: [_base_/ibcln.yml, _base_/test.yml]
