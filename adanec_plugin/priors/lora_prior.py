"""Low-rank adapters (LoRA; Hu et al., 2022) on the linear layers of any prior."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..checkpoints.state_dicts import StateDict
from ..registry import ARCHS
from ..utils.errors import AdanecError
from .base_prior import Prior, build_uninitialized_prior


class LowRankAdapter(nn.Module):
    """The update `up @ down` of one linear layer's weight."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, layer.in_features))
        self.up = nn.Parameter(torch.empty(layer.out_features, rank))

    def add_update(self, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """A forward hook for the layer. Unlike a merged weight, it needs no gradient of the weight's size."""
        low_rank = F.linear(inputs[0], self.down).flatten(0, -2)
        return torch.addmm(output.flatten(0, -2), low_rank, self.up.T).view(output.shape)


@ARCHS.register
class LoRAPrior(Prior):
    """A pretrained prior with adapters, which `train.prior_adapters` trains together with an expert.

    Loading merges the adapters into the base weights, so inference costs what the base prior costs. A model
    file stores the adapters even if it only references the base weights.

    Args:
        base: The `type` and the arguments of the pretrained prior.
        rank: The rank of each weight update.
    """

    # True if the base weights include the adapters' updates.
    is_merged: Tensor

    def __init__(self, base: dict[str, Any], rank: PositiveInt = 16) -> None:
        super().__init__()
        self.base = build_uninitialized_prior(base)
        for attribute in ("name", "channels", "default_layers", "repository", "is_global", "offline_help"):
            setattr(self, attribute, getattr(self.base, attribute))
        self.linear_layers = {
            name: layer for name, layer in self.base.named_modules() if isinstance(layer, nn.Linear)
        }
        if not self.linear_layers:
            raise AdanecError(f"LoRAPrior: the base prior '{self.name}' has no linear layer to adapt.")
        self.adapters = nn.ModuleList(LowRankAdapter(layer, rank) for layer in self.linear_layers.values())
        self.register_buffer("is_merged", torch.tensor(False))
        # They apply the adapters while those are not merged.
        self.hooks: list[RemovableHandle] = []

    def add_initial_adapters(self, base_state: StateDict) -> StateDict:
        """Returns this prior's state for the base weights, with adapters whose updates are zero."""
        state = {f"base.{key}": tensor for key, tensor in base_state.items()}
        generator = torch.Generator().manual_seed(0)
        for index, adapter in enumerate(self.adapters):
            down = torch.randn(adapter.get_parameter("down").shape, generator=generator)
            state[f"adapters.{index}.down"] = down * down.shape[1] ** -0.5
            state[f"adapters.{index}.up"] = torch.zeros(adapter.get_parameter("up").shape)
        return state | {"is_merged": torch.tensor(False)}

    def read(self, path: Path) -> StateDict:
        return self.add_initial_adapters(self.base.read(path))

    def download(self, sha256: str | None = None) -> StateDict:
        self.base.repository = self.repository
        state = self.add_initial_adapters(self.base.download(sha256))
        self.source = self.base.source
        return state

    def get_trained_state(self) -> StateDict:
        return self.adapters.state_dict(prefix="adapters.")

    def compute_weights(self, sign: int = 1) -> StateDict:
        """Returns each linear layer's weight plus `sign` times its update, by the base prior's keys."""
        return {
            f"{name}.weight": torch.addmm(
                layer.weight, adapter.get_parameter("up"), adapter.get_parameter("down"), alpha=sign
            )
            for (name, layer), adapter in zip(self.linear_layers.items(), self.adapters)
        }

    @torch.no_grad()
    def set_merged(self, is_merged: bool) -> None:
        """Adds the adapters' updates to the base weights if `is_merged`, and subtracts them otherwise."""
        if is_merged == bool(self.is_merged):
            return
        weights = self.compute_weights(1 if is_merged else -1)
        for layer, weight in zip(self.linear_layers.values(), weights.values()):
            layer.weight.data = weight
        self.is_merged = torch.full_like(self.is_merged, is_merged)
        while self.hooks:
            self.hooks.pop().remove()
        if not is_merged:
            for layer, adapter in zip(self.linear_layers.values(), self.adapters):
                self.hooks.append(layer.register_forward_hook(adapter.add_update))  # type: ignore[arg-type]

    def load_frozen_weights(self, state: StateDict, source: object) -> Self:
        super().load_frozen_weights(state, source).set_merged(True)
        return self

    def unfreeze_adapters(self) -> nn.Module:
        self.set_merged(False)
        self.is_trainable = True
        return self.adapters.requires_grad_(True)

    def forward(self, images: Tensor, layers: Collection[int]) -> Mapping[int, Tensor]:
        return self.base(images, layers)
