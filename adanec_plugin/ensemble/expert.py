"""The interface of the reflection removal backbones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import PositiveInt, TypeAdapter, ValidationError
from torch import Tensor, nn

from ..checkpoints.downloads import Download
from ..checkpoints.state_dicts import StateDict
from ..priors.base_prior import Features
from ..priors.cache import PriorConsumer
from ..registry import ARCHS
from ..utils.errors import AdanecError, is_out_of_memory
from ..utils.tensors import pad_to_multiple
from .prediction import Prediction

SIZE_CONSTRAINTS = ("side_multiple", "smallest_side")


@dataclass
class Published:
    """A network that was read from its authors' checkpoint files."""

    # The state dict, with keys renamed to this package's.
    state: StateDict
    files: tuple[str, ...]
    # The `network_g` arguments that differ from the defaults.
    arguments: dict[str, Any] = field(default_factory=dict)
    # False if the checkpoint contains only pretrained backbone weights.
    trained: bool = True


class Expert(PriorConsumer):
    """The base class of backbones, which map RGB images in [0, 1] to their transmission layer."""

    # Properties of the published checkpoints.
    published_short_side: ClassVar[int | None] = None
    published_download: ClassVar[Download | None] = None
    published_domains: ClassVar[tuple[str, ...]] = ()

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        """Predicts the layers of a batch.

        Args:
            lq: N×3×H×W images that satisfy `side_multiple` and `smallest_side`.
            features: The feature maps for each entry of `priors`.
        """
        raise NotImplementedError

    def forward(self, lq: Tensor) -> Tensor:
        """Returns the transmission of N×3×H×W `lq` of any size, for use in BasicSR's own models."""
        inputs = pad_to_multiple(lq, self.side_multiple, self.smallest_side)
        features = {name: taps(inputs) for name, taps in self.priors.items()}
        return self.predict(inputs, features).crop_layers(*lq.shape[2:]).transmission

    @classmethod
    def from_published(cls, checkpoints: Mapping[str, Any]) -> list[Published]:
        """Returns the networks of this architecture in `checkpoints` (file name -> contents)."""
        return []


class PlainExpert(Expert):
    """Adapts a module that returns the transmission, or a tuple (transmission, reflection, ...)."""

    def __init__(self, network: nn.Module, side_multiple: int, smallest_side: int) -> None:
        super().__init__()
        self.network = network
        self.side_multiple = side_multiple
        self.smallest_side = smallest_side

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        # The network may call `view` on its input or modify it in place, so pass a contiguous copy.
        try:
            output = self.network(lq.contiguous().clone())
        except (RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise AdanecError(
                f"{type(self.network).__name__} failed at {lq.shape[3]}×{lq.shape[2]} ({error}). "
                "If it has size constraints, set `side_multiple` or `smallest_side` in network_g."
            ) from error
        layers = list(output[:2]) if isinstance(output, tuple | list) else [output]
        if not layers or not all(isinstance(layer, Tensor) and layer.shape == lq.shape for layer in layers):
            raise AdanecError(
                f"{type(self.network).__name__} must return T or (T, R), in its input's shape. Set its scale "
                "to 1, and if it has size constraints, set `side_multiple` in network_g."
            )
        return Prediction(*layers)


def build_expert(options: Mapping[str, Any]) -> Expert:
    """Builds an `Expert` from `network_g` options. Any other module is wrapped in `PlainExpert`."""
    arch_class = ARCHS.get(options.get("type"))
    if isinstance(arch_class, type) and issubclass(arch_class, Expert):
        return ARCHS.build(options)
    network = ARCHS.build({key: value for key, value in options.items() if key not in SIZE_CONSTRAINTS})
    if isinstance(network, Expert):
        return network
    if type(network).__module__.partition(".")[0] == "adanec_plugin":
        raise AdanecError(f"{options['type']} is not a backbone.")
    constraints = [options.get(key, getattr(network, key, 1)) for key in SIZE_CONSTRAINTS]
    try:
        return PlainExpert(network, *map(TypeAdapter(PositiveInt).validate_python, constraints))
    except ValidationError:
        raise AdanecError(
            f"side_multiple and smallest_side must be positive integers; got {constraints}."
        ) from None
