"""`accelerate` replaces a network's layers with subclasses that run faster kernels.

The fast layers have the same parameters and no additional state, so saving, training and network
interpolation are unaffected. Kernel selection never depends on a timing, so results are reproducible.
"""

import copy
import os
from contextlib import suppress

import torch
from torch import Tensor, nn

from ..archs.arch_util import MultiScaleConv
from ..archs.compact_unet_arch import CompactUNet
from ..archs.gated_blocks import Gate
from ..archs.prior_unet_arch import PriorUNet
from ..archs.rdnet_arch import RDNet
from ..ensemble.expert import PlainExpert
from ..priors.swin_prior import Attention
from ..utils.devices import Convolution
from .attention import FastAttention
from .convolutions import FastConv2d, FastConvTranspose2d
from .elementwise_layers import FastGate, FastGroupNorm
from .linear import FastLinear
from .memory import configure_allocator
from .resizing import FastMultiScaleConv
from .strip_layers import STRIP_LAYERS, wrap_focalnet_mlps
from .threads import gomp_parallel

PROBE_SIZE = 64
# At the starter's working size, Winograd's method would save less time than loading Numba takes.
MIN_STARTER_WINOGRAD_SIZE = 1 << 22
SUPPORTS_FAST_LAYERS = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and gomp_parallel is not None
    and os.environ.get("NUMBA_DISABLE_JIT", "") in ("", "0")
)
FAST_LAYERS: dict[type, type] = {
    nn.Conv2d: FastConv2d,
    nn.ConvTranspose2d: FastConvTranspose2d,
    nn.Linear: FastLinear,
    MultiScaleConv: FastMultiScaleConv,
    Attention: FastAttention,
    Gate: FastGate,
    nn.GroupNorm: FastGroupNorm,
    **STRIP_LAYERS,
}


def to_channels_last(weight: Tensor) -> Tensor:
    """Returns a 4D `weight` in channels-last format. Unlike `Tensor.to`, it does not copy a 1×1 kernel."""
    nhwc = weight.permute(0, 2, 3, 1)
    return nhwc.contiguous().view(-1).view(nhwc.shape).permute(0, 3, 1, 2)


def optimize_module(module: nn.Module, on_cpu: bool) -> None:
    """Recursively converts convolution weights to channels-last and, if `on_cpu`, swaps in fast layers."""
    if isinstance(module, PlainExpert) and not supports_channels_last(module):
        return
    if isinstance(module, Convolution):
        for parameter in module.parameters():
            if parameter.ndim == 4:
                parameter.data = to_channels_last(parameter.data)
    if on_cpu and SUPPORTS_FAST_LAYERS:
        module.__class__ = FAST_LAYERS.get(type(module), type(module))
        if isinstance(module, RDNet):
            wrap_focalnet_mlps(module)
    for child in module.children():
        optimize_module(child, on_cpu)
    if isinstance(module, PriorUNet | CompactUNet):
        for layer in module.modules():
            if isinstance(layer, FastConv2d):
                layer.min_inference_size = MIN_STARTER_WINOGRAD_SIZE


@torch.no_grad()
def supports_channels_last(expert: PlainExpert) -> bool:
    """Runs a channels-last copy of `expert`: third-party code that calls `view` needs the default format."""
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        probe = copy.deepcopy(expert).cpu()
        optimize_module(probe.network, on_cpu=False)
        for training in True, False:
            probe.train(training)(torch.rand(2, 3, PROBE_SIZE, PROBE_SIZE, device="cpu"))
        return True
    return False


def accelerate[Network: nn.Module](network: Network, device: torch.device | str = "cpu") -> Network:
    """Moves `network` to `device` and optimizes it for that device, in place. Returns `network`."""
    on_cpu = torch.device(device).type == "cpu"
    if on_cpu:
        configure_allocator()
    optimize_module(network.to(device), on_cpu)
    return network
