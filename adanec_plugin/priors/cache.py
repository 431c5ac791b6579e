"""Connects networks to the priors that they use, and keeps one instance of each prior."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from cachetools import LRUCache, cached
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict, select_prefix
from ..registry import ARCHS
from ..utils.errors import AdanecError
from .base_prior import Prior, build_uninitialized_prior

# The prefix of a prior's tensors in the state dict of a BasicSR checkpoint.
PRIOR_PREFIX = "priors."


class PriorDescription(NamedTuple):
    """The attributes of a `Prior` that do not depend on its weights."""

    options: dict[str, Any]
    name: str
    offline_help: str
    default_layers: Sequence[int]
    channels: Sequence[int]


@cached(LRUCache(64), key=lambda options: (ARCHS.get(options["type"]), repr(options)))
def describe_prior(options: Mapping[str, Any]) -> PriorDescription:
    """Builds the prior once for all networks that name these `options`, and returns its description."""
    prior = build_uninitialized_prior(options)
    return PriorDescription(*(getattr(prior, field) for field in PriorDescription._fields))


class Taps:
    """A feature extractor: selected layers of a prior. The prior is not a submodule of the calling network.

    Args:
        type: The registered name of the prior's class.
        layers: The layer indices; by default the prior's `default_layers`.
        **arguments: The prior's constructor arguments.
    """

    def __init__(self, type: str, layers: Iterable[int] | None = None, **arguments: Any) -> None:
        prior = describe_prior({"type": type, **arguments})
        self.options = prior.options
        self.name = prior.name
        self.offline_help = prior.offline_help
        self.layers = tuple(prior.default_layers if layers is None else layers)
        layer_count = len(prior.channels)
        if not self.layers or not all(layer in range(layer_count) for layer in self.layers):
            raise AdanecError(f"Invalid layers={layers}: {self.name} has the layers 0 to {layer_count - 1}.")
        self.channels = [prior.channels[layer] for layer in self.layers]
        self.assigned_prior: Prior | None = None
        # Tensors from the network's checkpoint, which replace some or all of the pretrained ones.
        self.stored_state: StateDict = {}

    @property
    def prior(self) -> Prior:
        """The assigned prior. If there is none, the first access loads the pretrained one."""
        if self.assigned_prior is None:
            PriorCache().assign_priors([self])
        assert self.assigned_prior is not None
        return self.assigned_prior

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Maps N×3×H×W `images` to one N×C×h×w feature map per entry of `layers`."""
        features = self.prior.get_replica(images.device)(images, self.layers)
        return [features[layer] for layer in self.layers]

    def __deepcopy__(self, memo: dict) -> Self:
        # Copies of a network share its priors.
        return self


def build_taps(entries: Sequence[Mapping[str, Any]]) -> dict[str, Taps]:
    """Builds one `Taps` per entry of a `priors` option, keyed by index. An entry has its arguments."""
    for entry in entries:
        if "type" not in entry:
            raise AdanecError(f"Each entry of `priors` needs a `type`, but {entry} has none.")
    return {str(index): Taps(**entry) for index, entry in enumerate(entries)}


class PriorConsumer(nn.Module):
    """A network with input size constraints, which may use priors. Callers pad and crop to satisfy them."""

    # The input's height and width must be multiples of `side_multiple`, and at least `smallest_side`.
    side_multiple: int = 1
    smallest_side: int = 1
    priors: Mapping[str, Taps] = {}
    # The submodules that stay in float32 under mixed precision. A prior may define this attribute too.
    sensitive_parts: tuple[str, ...] = ()

    def extract_prior_states(self, state: StateDict, prefix: str = "") -> None:
        """Moves the tensors under `prefix` and `PRIOR_PREFIX` from `state` to the `Taps` in `priors`."""
        for name, taps in self.priors.items():
            prior_prefix = f"{prefix}{PRIOR_PREFIX}{name}."
            if prior_state := select_prefix(prior_prefix, state):
                taps.stored_state = prior_state
                taps.assigned_prior = None
                for key in prior_state:
                    del state[prior_prefix + key]

    # These two let BasicSR's own models load an exported checkpoint, and keep its priors in those they save.
    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        self.extract_prior_states(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, taps in self.priors.items():
            for key, tensor in taps.stored_state.items():
                destination[f"{prefix}{PRIOR_PREFIX}{name}.{key}"] = tensor


class PriorCache:
    """The loaded priors, without duplicates. `files` maps a prior's name to a local weights file."""

    def __init__(self, files: Mapping[str, Path] | None = None) -> None:
        self.files = dict(files or {})
        self.priors: list[Prior] = []
        # The contents of network checkpoints, by file name. Some embed a prior's weights.
        self.checkpoints: dict[str, Mapping[str, Any]] = {}

    def load_pretrained(self, options: Mapping[str, Any]) -> Prior:
        """Loads a prior from `files`, else from `checkpoints`, else by download; never random weights."""
        prior = build_uninitialized_prior(options)
        if prior.name not in self.files and (embedded_prior := self.load_embedded(prior, self.checkpoints)):
            return embedded_prior
        return prior.load_frozen_weights(self.fetch_state(prior), self.files.get(prior.name, prior.name))

    def fetch_state(self, prior: Prior) -> StateDict:
        """Returns the pretrained tensors of `prior`, from `files` or else by download."""
        path = self.files.get(prior.name)
        return prior.read(path) if path else prior.download()

    def load_stored(self, taps: Taps) -> Prior:
        """Loads the prior of `taps` from its `stored_state`, and any other tensors as pretrained."""
        prior = build_uninitialized_prior(taps.options)
        state = taps.stored_state
        if prior.state_dict().keys() - state.keys():
            state = self.fetch_state(prior) | state
        return prior.load_frozen_weights(state, prior.name)

    def load_embedded(self, prior: Prior, checkpoint_names: Iterable[str]) -> Prior | None:
        """Loads `prior` from the first of these checkpoints that has all its tensors, or returns None."""
        for name in checkpoint_names:
            state = prior.found_in(self.checkpoints[name])
            if len(state) == len(prior.state_dict()):
                return prior.load_frozen_weights(state, name)
        return None

    def add_prior(self, prior: Prior) -> Prior:
        """Returns the cached prior that is identical to `prior`. If there is none, caches `prior`."""
        cached_prior = next(filter(prior.is_identical, self.priors), None)
        if cached_prior is None:
            self.priors.append(prior)
            return prior
        if prior.source is None:
            # Weights that were embedded in a file must stay usable offline.
            cached_prior.source = None
        return cached_prior

    def assign_priors(self, all_taps: Iterable[Taps]) -> None:
        """Assigns a cached prior to each of `all_taps`.

        One that already has a prior keeps those weights. The others get a cached prior with the same options,
        or else the pretrained weights.
        """
        for taps in sorted(all_taps, key=lambda taps: taps.assigned_prior is None):
            if taps.stored_state and not taps.assigned_prior:
                taps.assigned_prior = self.load_stored(taps)
            matching_priors = (prior for prior in self.priors if prior.options == taps.options)
            taps.assigned_prior = self.add_prior(
                taps.assigned_prior or next(matching_priors, None) or self.load_pretrained(taps.options)
            )

    def check_files(self) -> None:
        """Raises AdanecError if a cached prior differs from the weights that `files` has for its name."""
        for prior in self.priors:
            if prior.name in self.files and not prior.is_identical(self.load_pretrained(prior.options)):
                raise AdanecError(
                    f"{self.files[prior.name]} is not the {prior.name} that these networks were trained with."
                )
