# The routed model beside its joint network and its experts.
_base_: _shared.yml
name: starter
model_type: AdanecTestModel

datasets:
  test_real10: &size {short_side: 320, resize: antialiased}
  test_rsir_val: *size
  test_dorm_night: *size
  test_ceilnet: *size

test:
  model: $output_root/experiments/starter/models/final.safetensors
  joint: $output_root/experiments/starter_joint/models/final.safetensors
  metrics: [psnr, ssim]
