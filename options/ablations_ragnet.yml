# The router's ablations, after adanec_ragnet.yml. Each expert alone, and `avg`, are rows of every test.
# With two experts only the IDE loss has a gradient, so there is no router without it.
stages:
  - {_base_: [rtaw_ragnet.yml, _base_/cl.yml], name: rtaw_ragnet_cl}
  - {_base_: [rtaw_ragnet.yml, _base_/pl.yml], name: rtaw_ragnet_pl}
  - _base_: test_ragnet.yml
    name: ablations_ragnet
    test:
      others:
        cl: $output_root/experiments/rtaw_ragnet_cl/models/final.safetensors
        pl: $output_root/experiments/rtaw_ragnet_pl/models/final.safetensors
