"""Matrix products through oneDNN, for CPUs on which PyTorch's default ones take over twice as long."""

import torch
from torch import Tensor, nn

from .conditions import IS_MKL_SLOW, is_autocast_enabled, is_eager_cpu

# A smaller product does not amortize oneDNN's setup time.
MIN_MULTIPLY_ADDS = 4_000_000


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`, through oneDNN if `IS_MKL_SLOW`. oneDNN's operator has no gradient."""
    if IS_MKL_SLOW:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class FastLinear(nn.Linear):
    """Uses `apply_linear` for a large float32 product on the CPU that needs no gradient."""

    def forward(self, x: Tensor) -> Tensor:
        needs_grad = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (x, *self.parameters())
        )
        if (
            needs_grad
            or not is_eager_cpu(x)
            or is_autocast_enabled()
            or x.numel() * self.out_features < MIN_MULTIPLY_ADDS
        ):
            return super().forward(x)
        return apply_linear(x, self.weight, self.bias)
