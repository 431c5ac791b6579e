# The paper's test sets. `$backbone` and `$joint` come from the backbone's own base file.
name: test_$backbone
model_type: AdanecTestModel

datasets:
  test_real20: {protocol: errnet}
  test_wild: {protocol: errnet, short_side: native}
  test_postcard: {protocol: errnet, short_side: native}
  test_solid: {protocol: errnet, short_side: native}
  test_nature20: {protocol: errnet, short_side: native}

test:
  model: $output_root/experiments/rtaw_$backbone/models/final.safetensors
  joint: $joint
