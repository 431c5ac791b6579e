"""Window attention with a Numba kernel, for CPUs on which PyTorch's matrix products are slow."""

import torch
from torch import Tensor

from ..priors.swin_prior import Attention
from .conditions import IS_MKL_SLOW, is_eager_cpu
from .memory import as_float32

# A smaller input does not amortize the time to import Numba.
MIN_MULTIPLY_ADDS = 30_000_000


class FastAttention(Attention):
    """Runs the Numba kernel in CPU inference if `IS_MKL_SLOW`, and PyTorch's kernel otherwise."""

    def forward(self, qkv: Tensor, bias: Tensor) -> Tensor:
        _, token_count, _, _, head_dim = qkv.shape
        if not IS_MKL_SLOW or torch.is_grad_enabled() or not is_eager_cpu(qkv):
            return super().forward(qkv, bias)
        if token_count % 8 or head_dim % 8 or qkv.numel() * token_count < MIN_MULTIPLY_ADDS:
            return super().forward(qkv, bias)
        from .attention_loops import compute_attention

        return compute_attention(as_float32(qkv), bias.float())
