"""Keeps sensitive layers in float32 under bfloat16 autocast."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..archs.arch_util import MultiScaleConv
from ..utils.devices import Convolution
from ..utils.errors import AdanecError

# A convolution with at most this many input or output channels reads or writes an image,
# where bfloat16 rounding would be visible.
MAX_IMAGE_CHANNELS = 12


def forward_in_float32(layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the `forward` of `layer`'s class on `x` in float32, with autocast disabled."""
    with torch.autocast(x.device.type, enabled=False):
        return type(layer).forward(layer, x.float(), *args, **kwargs)


def keep_sensitive_in_float32(network: nn.Module) -> None:
    """Disables autocast in the layers that read or write an image or are in a module's `sensitive_parts`."""
    try:
        sensitive_parts = [
            module.get_submodule(name)
            for module in network.modules()
            for name in getattr(module, "sensitive_parts", ())
        ]
    except AttributeError as error:
        raise AdanecError(f"sensitive_parts: {error}.") from None
    sensitive_layers = {layer for part in sensitive_parts for layer in part.modules()}
    for layer in network.modules():
        is_image_layer = (
            isinstance(layer, Convolution)
            and min(layer.in_channels, layer.out_channels) <= MAX_IMAGE_CHANNELS
        )
        is_sensitive = isinstance(layer, Convolution | nn.Linear) and layer in sensitive_layers
        if (is_image_layer or is_sensitive) and not isinstance(layer, MultiScaleConv):
            layer.forward = partial(forward_in_float32, layer)  # type: ignore[method-assign]
