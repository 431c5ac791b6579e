# The test sets as DSRNet, DSIT and RDNet are scored on them.
_base_: test.yml

sets:
  real20:
    root: [$data_root/test/real20_420, $data_root/real]

datasets:
  test_real20: &theirs {protocol: multiple32}
  test_wild: *theirs
  test_postcard: *theirs
  test_solid: *theirs
  test_nature20: *theirs

test: {quote: true}
