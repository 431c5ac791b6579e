# The paper's main table for RAGNet.
_base_: [_base_/ragnet.yml, _base_/test.yml]

datasets:
  test_real20: &theirs {protocol: ragnet}
  test_wild: *theirs
  test_postcard: *theirs
  test_solid: *theirs
  test_nature20: *theirs
