"""The base class of priors: frozen, pretrained feature extractors for experts, routers and losses."""

import copy
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..checkpoints.downloads import HubFile, fetch_hub_weights
from ..checkpoints.reading import read_checkpoint
from ..checkpoints.state_dicts import StateDict, build_uninitialized, hash_weights, load_weights
from ..registry import ARCHS
from ..utils.errors import AdanecError, format_names

# A key of a network's `priors` -> the N×C×h×w feature maps of the requested layers, in the requested order.
Features = Mapping[str, Sequence[Tensor]]
REPLICAS: WeakKeyDictionary["Prior", dict[torch.device, "Prior"]] = WeakKeyDictionary()
REPLICA_LOCK = threading.Lock()


class Prior(nn.Module):
    """A frozen, pretrained feature extractor, which always stays in evaluation mode.

    A subclass sets `name`, `channels` and `default_layers`, and implements `forward`.
    """

    # Its key in the option `priors`.
    name: str
    # The channel count of each layer.
    channels: Sequence[int]
    # The layer indices that `Taps` uses if `layers` is not given.
    default_layers: Sequence[int]
    # The Hugging Face repository of its weights.
    repository: str | None = None
    # The origin of the loaded weights, if a model file can reference them instead of embedding them.
    source: HubFile | None = None
    # Its `type` and constructor arguments, with the defaults filled in.
    options: dict[str, Any]
    # True while `train.prior_adapters` trains its adapters.
    is_trainable = False
    # True if every feature depends on the whole image, and the cost has a limit at any image size. Tiled
    # inference then runs it once on the whole image.
    is_global = False
    # Appended to the error message if its weights cannot be downloaded.
    offline_help = "Set the path of its weights file in the option `priors`."

    def forward(self, images: Tensor, layers: Collection[int]) -> Mapping[int, Tensor]:
        """Maps N×3×H×W RGB `images` in [0, 1] to an N×C×h×w feature map for each index in `layers`."""
        raise NotImplementedError

    def found_in(self, contents: Mapping[str, Any]) -> StateDict:
        """Returns the entries of this prior's state dict that the checkpoint `contents` contains."""
        return {key: contents[key] for key in self.state_dict() if key in contents}

    def read(self, path: Path) -> StateDict:
        """Reads this prior's state dict from the checkpoint at `path`."""
        return self.found_in(read_checkpoint(path))

    def download(self, sha256: str | None = None) -> StateDict:
        """Downloads its state dict from `repository` and sets `source`. Verifies `sha256` if given."""
        if not self.repository:
            raise AdanecError(f"The prior '{self.name}' has no download `repository`. {self.offline_help}")
        path, self.source = fetch_hub_weights(self.repository, sha256)
        return self.read(path)

    def get_trained_state(self) -> StateDict:
        """Returns the tensors missing from the pretrained weights, which a model file must always store."""
        return {}

    def unfreeze_adapters(self) -> nn.Module | None:
        """Makes its adapters trainable and returns them, if it has any."""
        return None

    def load_frozen_weights(self, state: StateDict, source: object) -> Self:
        """Loads `state` and freezes the parameters. `source` names the weights in error messages."""
        load_weights(self, state, source)
        return self.requires_grad_(False)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the state dict, computed on first access."""
        return hash_weights(self)

    def get_replica(self, device: torch.device) -> "Prior":
        """Returns this prior if it is on `device`, or else a cached copy on `device`.

        The replicas of `DataParallel` share their priors and run concurrently, so none may move a prior.
        """
        if all(parameter.device == device for parameter in self.parameters()):
            return self
        with REPLICA_LOCK:
            replicas = REPLICAS.setdefault(self, {})
            if device not in replicas:
                replicas[device] = copy.deepcopy(self).to(device)
            return replicas[device]

    def is_identical(self, other: "Prior") -> bool:
        """Returns whether `other` has the same options and weights."""
        return self is other or (self.options == other.options and self.digest == other.digest)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def build_uninitialized_prior(options: Mapping[str, Any]) -> Prior:
    """Builds the prior that `options` describes, without initializing or loading its weights."""
    prior_class = ARCHS.get(options.get("type"))
    if not (isinstance(prior_class, type) and issubclass(prior_class, Prior)):
        prior_names = format_names(
            name for name, entry in ARCHS.entries.items() if Prior in getattr(entry, "__mro__", ())
        )
        raise AdanecError(f"{options['type']} is not a prior. The registered priors are: {prior_names}.")
    prior = build_uninitialized(lambda: ARCHS.build(options)).eval()
    prior.options = ARCHS.fill_defaults(options)
    return prior
