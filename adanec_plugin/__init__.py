"""Single-image reflection removal with AdaNEC, as a BasicSR plugin.

Importing this package is cheap. Its networks, models, losses, datasets and metrics enter BasicSR's
registries as soon as BasicSR is imported too.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from .basicsr_compat.removed_modules import provide_removed_modules
from .utils.errors import AdanecError
from .utils.opencv import import_opencv
from .utils.version import __version__

if TYPE_CHECKING:
    from .data.batched_synthesis import ImagePairs as ImagePairs
    from .data.samples import Batch as Batch
    from .data.synthesis import Blend as Blend
    from .ensemble.expert import Expert as Expert
    from .ensemble.expert import Published as Published
    from .ensemble.prediction import Prediction as Prediction
    from .ensemble.router import Router as Router
    from .inference.remover import Remover as Remover
    from .inference.remover import load as load
    from .losses.base_loss import RestorationLoss as RestorationLoss
    from .models.expert_model import AdanecExpertModel as AdanecExpertModel
    from .models.router_model import AdanecRouterModel as AdanecRouterModel
    from .priors.base_prior import Features as Features
    from .priors.base_prior import Prior as Prior
    from .priors.cache import Taps as Taps
    from .registry import ARCHS as ARCHS
    from .registry import BATCHED_SYNTHESES as BATCHED_SYNTHESES
    from .registry import DATASETS as DATASETS
    from .registry import LOSSES as LOSSES
    from .registry import METRICS as METRICS
    from .registry import MODELS as MODELS
    from .registry import OPTIMIZERS as OPTIMIZERS
    from .registry import SYNTHESES as SYNTHESES

# Module -> its public names, which are imported on first access.
LAZY_EXPORTS = {
    "data.batched_synthesis": ["ImagePairs"],
    "data.samples": ["Batch"],
    "data.synthesis": ["Blend"],
    "ensemble.expert": ["Expert", "Published"],
    "ensemble.prediction": ["Prediction"],
    "ensemble.router": ["Router"],
    "inference.remover": ["Remover", "load"],
    "losses.base_loss": ["RestorationLoss"],
    "models": ["AdanecExpertModel", "AdanecRouterModel"],
    "priors.base_prior": ["Features", "Prior"],
    "priors.cache": ["Taps"],
    "registry": [
        *("ARCHS", "DATASETS", "LOSSES", "METRICS", "MODELS"),
        *("BATCHED_SYNTHESES", "OPTIMIZERS", "SYNTHESES"),
    ],
}
__all__ = ["AdanecError", "__version__"]
__all__ += [name for names in LAZY_EXPORTS.values() for name in names]

provide_removed_modules()
register_post_import_hook(lambda _: import_module("adanec_plugin.models"), "basicsr")


def __getattr__(name: str) -> Any:
    for module, names in LAZY_EXPORTS.items():
        if name in names:
            import_opencv()
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
