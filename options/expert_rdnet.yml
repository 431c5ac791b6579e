# One RDNet expert. For another: --force_yml variables:domain=real89
_base_: [_base_/rdnet.yml, _base_/expert.yml]
variables: {domain: syn_rdnet}
