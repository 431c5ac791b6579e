"""Memory-bound layers that avoid temporary copies during CPU inference."""

import torch
from torch import Tensor, nn

from ..archs.gated_blocks import Gate
from .conditions import is_cpu_inference
from .memory import allocate_like, as_float32


class FastGroupNorm(nn.GroupNorm):
    """Computes instance normalization (one channel per group) with a single full-size buffer."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.num_groups == self.num_channels and self.affine and is_cpu_inference(x)):
            return super().forward(x)
        x = as_float32(x)
        output = allocate_like(x)
        mean = x.mean((2, 3), keepdim=True)
        variance = torch.sub(x, mean, out=output).square_().mean((2, 3), keepdim=True)
        scale = self.weight[:, None, None] * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None] - mean * scale, x, scale, out=output)


class FastGate(Gate):
    """Multiplies each stream by the other stream's second half, without the copy that `flip` makes."""

    def multiply_halves(self, first: Tensor, second: Tensor) -> Tensor:
        if not (self.paired and is_cpu_inference(first[0])):
            return super().multiply_halves(first, second)
        output = first.new_empty(first.shape)
        for stream in range(2):
            torch.mul(first[stream], second[1 - stream], out=output[stream])
        return output
