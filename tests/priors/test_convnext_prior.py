"""`ConvNeXtPrior` against timm's implementation of the same published weights."""

import pytest
import torch
from helpers import seeded

from adanec_plugin.priors.cache import Taps


@pytest.mark.parametrize("size", [(64, 96), (9, 50)])
def test_features_match_timm(size):
    images = seeded.image("input", *size)
    actual = Taps("ConvNeXtPrior")(images)
    expected = Taps("TimmPrior", name="convnext_atto.d2_in1k")(images)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
