# The router's ablations, after adanec_errnet.yml. Each expert alone, and `avg`, are rows of every test.
stages:
  - {_base_: [rtaw_errnet.yml, _base_/no_ide.yml], name: rtaw_errnet_no_ide}
  - {_base_: [rtaw_errnet.yml, _base_/cl.yml], name: rtaw_errnet_cl}
  - {_base_: [rtaw_errnet.yml, _base_/pl.yml], name: rtaw_errnet_pl}
  - _base_: test_errnet.yml
    name: ablations_errnet
    test:
      others:
        no_ide: $output_root/experiments/rtaw_errnet_no_ide/models/final.safetensors
        cl: $output_root/experiments/rtaw_errnet_cl/models/final.safetensors
        pl: $output_root/experiments/rtaw_errnet_pl/models/final.safetensors
