"""`NetworkAverage`: its output, and the priors that its networks share."""

import math

import pytest
import torch
from helpers import TINY, seeded

from adanec_plugin import AdanecError
from adanec_plugin.ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from adanec_plugin.ensemble.expert import build_expert


def build_average(*networks):
    options = {"type": "NetworkAverage", "networks": list(networks)}
    return Ensemble(EnsembleMetadata([ExpertMetadata("joint", options)]), [build_expert(options)]).eval()


@torch.no_grad()
def test_output_is_the_weighted_mean_of_the_networks():
    torch.manual_seed(0)
    [expert] = build_average(TINY["PriorUNet"], TINY["CompactUNet"]).experts
    for parameter in expert.parameters():
        parameter.normal_(std=0.1)
    expert.logits.copy_(torch.tensor([math.log(3), 0]))
    lq = torch.cat([seeded.image("input", 32, 48), seeded.image("transmission", 32, 48)])
    first, second = (network(lq) for network in expert.networks)
    assert (first - second).abs().mean() > 1e-3
    torch.testing.assert_close(expert(lq), 0.75 * first + 0.25 * second)


def test_a_shared_prior_runs_once():
    ensemble = build_average(TINY["PriorUNet"], TINY["PriorUNet"] | {"widths": [8], "depths": [0]})
    [prior] = ensemble.priors
    calls = []
    prior.register_forward_hook(lambda *arguments: calls.append(arguments))
    assert ensemble(seeded.image("input", 21, 30)).shape == (1, 3, 21, 30)
    assert len(calls) == 1


def test_one_network_is_rejected():
    with pytest.raises(AdanecError, match="NetworkAverage option 'networks'"):
        build_average(TINY["CompactUNet"])
