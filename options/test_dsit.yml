# The main table for DSIT.
_base_: [_base_/dsit.yml, _base_/test_later.yml]
