"""LPIPS and DISTS, from TorchMetrics. Like BasicSR's metrics, they take BGR images in [0, 255]."""

from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, Literal
from unittest.mock import patch

import numpy as np

from ..photo_io.pixels import to_batch
from ..registry import METRICS
from ..utils.errors import AdanecError
from .reflection import require_side

MIN_SIDE = 32
# `score` runs on several threads, and the kernel settings are global.
KERNEL_LOCK = Lock()


@cache
def load_network(name: str, device: Any) -> Any:
    """Loads the DISTS network if `name` is "dists", or else LPIPS with the backbone `name`, on `device`."""
    from ..checkpoints.reading import read_checkpoint

    try:
        from torchmetrics.functional.image.dists import DISTSNetwork
        from torchmetrics.image import LearnedPerceptualImagePatchSimilarity
    except ImportError:
        raise AdanecError("LPIPS and DISTS need the `learned` extra: pip install torchmetrics.") from None
    try:
        # TorchMetrics' own functions would build the network again for every image.
        # Its weights and torchvision's are non-zip checkpoints, and its constructors take no state dict.
        with patch("torch.load", lambda path, *_, **__: read_checkpoint(Path(path))):
            if name == "dists":
                return DISTSNetwork().eval().to(device)
            return LearnedPerceptualImagePatchSimilarity(name).net.to(device)  # type: ignore[arg-type]
    except (OSError, RuntimeError) as error:
        raise AdanecError(
            f"torchvision's weights for '{name}' could not be downloaded ({error}). To work offline, "
            "copy ~/.cache/torch/hub/checkpoints from a machine that has computed it once."
        ) from None


def compute_distance(name: str, img: np.ndarray, img2: np.ndarray, device: Any, **kwargs: Any) -> float:
    """Runs the network `name` on two (H, W, 3) BGR images in [0, 255], with `kwargs` for its forward."""
    import torch

    from ..utils.devices import resolve_device, use_exact_kernels

    require_side(img, MIN_SIDE, "LPIPS or DISTS")
    device = resolve_device(device)
    with KERNEL_LOCK, torch.no_grad(), use_exact_kernels(device):
        network = load_network(name, device)
        output, gt = (to_batch(image[..., ::-1] / 255).to(device) for image in (img, img2))
        return float(network(output, gt, **kwargs))


@METRICS.register
def calculate_reflection_lpips(
    img: np.ndarray,
    img2: np.ndarray,
    net: Literal["alex", "vgg", "squeeze"] = "alex",
    device: Any = None,
    **_: Any,
) -> float:
    """Calculate LPIPS (Zhang et al., 2018).

    Args:
        img: (H, W, 3) BGR output in [0, 255].
        img2: Ground truth of the same shape and range.
        net: The backbone.
        device: The device to run on; by default a GPU if there is one.
    """
    return compute_distance(net, img, img2, device, normalize=True)


@METRICS.register
def calculate_reflection_dists(img: np.ndarray, img2: np.ndarray, device: Any = None, **_: Any) -> float:
    """Calculate DISTS (Ding et al., 2020).

    Args:
        img: (H, W, 3) BGR output in [0, 255].
        img2: Ground truth of the same shape and range.
        device: The device to run on; by default a GPU if there is one.
    """
    return compute_distance("dists", img, img2, device)
