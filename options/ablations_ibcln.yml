# The router's ablations, after adanec_ibcln.yml. Each expert alone, and `avg`, are rows of every test.
stages:
  - {_base_: [rtaw_ibcln.yml, _base_/no_ide.yml], name: rtaw_ibcln_no_ide}
  - {_base_: [rtaw_ibcln.yml, _base_/cl.yml], name: rtaw_ibcln_cl}
  - {_base_: [rtaw_ibcln.yml, _base_/pl.yml], name: rtaw_ibcln_pl}
  - _base_: test_ibcln.yml
    name: ablations_ibcln
    test:
      others:
        no_ide: $output_root/experiments/rtaw_ibcln_no_ide/models/final.safetensors
        cl: $output_root/experiments/rtaw_ibcln_cl/models/final.safetensors
        pl: $output_root/experiments/rtaw_ibcln_pl/models/final.safetensors
