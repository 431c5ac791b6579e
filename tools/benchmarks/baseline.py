"""AdaNEC over ERRNet, as its authors compute it: the whole hypercolumn, every expert, eager float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from adanec_plugin.archs.errnet_arch import ERRNet
from adanec_plugin.ensemble.ensemble import Ensemble
from adanec_plugin.losses.errnet_loss import LAYERS
from adanec_plugin.losses.loss_util import compute_edge_l1
from adanec_plugin.utils.tensors import normalize_imagenet


class Baseline:
    """`model` has not been tuned, so it has PyTorch's own layers in their usual layout."""

    def __init__(self, model: Ensemble) -> None:
        self.model = model
        self.vgg = model.experts[0].priors["vgg"]
        self.optimizer = torch.optim.Adam(model.router.parameters(), 1e-4)

    def compute_hypercolumn(self, lq: Tensor) -> Tensor:
        return torch.cat([lq, *(F.interpolate(x, lq.shape[2:], mode="bilinear") for x in self.vgg(lq))], 1)

    @staticmethod
    def run_errnet(network: ERRNet, column: Tensor) -> Tensor:
        x = network.up(network.blocks(network.down(F.conv2d(column, network.head.weight, network.head.bias))))
        pyramid = network.pyramid
        levels = [
            F.leaky_relu_(level(F.avg_pool2d(x, 4 << i)), 0.2) for i, level in enumerate(pyramid.levels)
        ]
        x = torch.cat([*(F.interpolate(level, x.shape[2:]) for level in levels), x], 1)
        return network.out(F.leaky_relu_(F.conv2d(x, pyramid.mix.weight, pyramid.mix.bias), 0.2))

    @torch.no_grad()
    def compute_outputs(self, lq: Tensor, count: int | None = None) -> Tensor:
        column = self.compute_hypercolumn(lq)
        return torch.cat([self.run_errnet(expert, column) for expert in self.model.experts[:count]])  # type: ignore[arg-type]

    def compute_logits(self, lq: Tensor) -> Tensor:
        return self.model.router(lq, (), {})[0]

    @torch.no_grad()
    def run_of(self, lq: Tensor) -> Tensor:
        return torch.tensordot(self.compute_logits(lq).softmax(0), self.compute_outputs(lq), 1)[None]

    def run_ni(self, lq: Tensor) -> Tensor:
        """Runs one expert, which is the cost of a merged network."""
        return self.compute_outputs(lq, 1)

    def run_step(self, lq: Tensor, gt: Tensor) -> None:
        """Runs one router update on an aligned pair of the first domain, without the adversarial term."""
        logits = self.compute_logits(lq)
        fused = torch.tensordot(logits[1:].softmax(0), self.compute_outputs(lq)[1:], 1)[None]
        loss = 0.2 * F.mse_loss(fused, gt) + 0.4 * compute_edge_l1(fused, gt) - 0.1 * logits.log_softmax(0)[0]
        features = (self.vgg(normalize_imagenet(x).contiguous()) for x in (fused, gt))
        loss += 0.1 * sum(weight * F.l1_loss(*pair) for weight, *pair in zip(LAYERS.values(), *features))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
