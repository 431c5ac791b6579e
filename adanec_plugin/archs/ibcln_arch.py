"""IBCLN, the iterative boost convolutional LSTM network (Li et al., CVPR 2020)."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict, find_state_dict, rename_keys
from ..ensemble.expert import Expert, Published
from ..ensemble.prediction import Prediction
from ..priors.base_prior import Features
from ..registry import ARCHS
from ..utils.errors import AdanecError, format_names
from .arch_util import build_conv, interleave_relu

# For each attribute of `LayerNetwork`, the authors' names of its convolutions.
PUBLISHED_LAYERS = {
    "full": ["conv1"],
    "half_size": ["conv2", "conv3"],
    "quarter": ["conv4", "conv5", "conv6", "diconv1", "diconv2", "diconv3", "diconv4", "conv7"],
    "from_memory": ["conv8"],
    "up_to_half": ["deconv1"],
    "refine_half": ["conv9"],
    "up_to_full": ["deconv2"],
    "out": ["conv10", "output"],
    "quarter_out": ["outframe1"],
    "half_out": ["outframe2"],
}
PUBLISHED_KEYS = {
    rf"^{published_name}\.0": f"{attribute}.{2 * index}"
    for attribute, published_names in PUBLISHED_LAYERS.items()
    for index, published_name in enumerate(published_names)
}
# The hidden state and the cell state.
LSTMState = tuple[Tensor, Tensor]


class UpsampleBlock(nn.Sequential):
    """Doubles H×W by a transposed convolution, smooths its checkerboard artifacts and adds `skip`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        return self.smooth_and_add(self[0](x), skip)

    def smooth_and_add(self, x: Tensor, skip: Tensor) -> Tensor:
        """Applies a 2×2 box filter (reflect-padded at the top and left) and ReLU to `x`, and adds `skip`."""
        return F.avg_pool2d(F.pad(x, (1, 0, 1, 0), mode="reflect"), 2, stride=1).relu_() + skip


class LayerNetwork(nn.Module):
    """G_T or G_R: an encoder-decoder with a convolutional LSTM that carries state between iterations."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half_channels = 2 * width
        quarter_channels = 4 * width
        self.full = interleave_relu(build_conv(9, width, 5))
        self.half_size = interleave_relu(
            build_conv(width, half_channels, stride=2), build_conv(half_channels, half_channels)
        )
        self.quarter = interleave_relu(
            build_conv(half_channels, quarter_channels, stride=2),
            *(
                build_conv(quarter_channels, quarter_channels, dilation=dilation)
                for dilation in (1, 1, 2, 4, 8, 16, 1)
            ),
        )
        # The four LSTM gates are one convolution, split by source: the first iteration has no hidden state.
        self.gates_of_input = build_conv(quarter_channels, 4 * quarter_channels)
        self.gates_of_memory = nn.Conv2d(quarter_channels, 4 * quarter_channels, 3, padding=1, bias=False)
        self.from_memory = interleave_relu(build_conv(quarter_channels, quarter_channels))
        self.up_to_half = UpsampleBlock(quarter_channels, half_channels)
        self.refine_half = interleave_relu(build_conv(half_channels, half_channels)).append(nn.Dropout(0.3))
        self.up_to_full = UpsampleBlock(half_channels, width)
        self.out = interleave_relu(build_conv(width, width // 2), build_conv(width // 2, 3))
        self.quarter_out = interleave_relu(build_conv(quarter_channels, 3))
        self.half_out = interleave_relu(build_conv(half_channels, 3))

    def update_lstm_state(self, x: Tensor, state: LSTMState | None) -> LSTMState:
        """Runs one LSTM step on `x`. A `state` of None stands for zeros."""
        gates = self.gates_of_input(x)
        if state is not None:
            gates += self.gates_of_memory(state[0])
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = input_gate.sigmoid() * candidate.tanh()
        if state is not None:
            cell = torch.addcmul(cell, forget_gate.sigmoid(), state[1])
        hidden = output_gate.sigmoid() * cell.tanh()
        return hidden, cell

    def forward(
        self, images: list[Tensor], state: LSTMState | None
    ) -> tuple[Tensor, LSTMState, list[Tensor]]:
        """Runs one iteration.

        Args:
            images: The input and the latest transmission and reflection estimates, each N×3×H×W.
            state: The LSTM state of the previous iteration, or None in the first.

        Returns:
            The new N×3×H×W estimate, the new LSTM state, and the decoder features at 1/2 and 1/4 size.
        """
        full = self.full(torch.cat(images, 1))
        half = self.half_size(full)
        state = self.update_lstm_state(self.quarter(half), state)
        quarter = self.from_memory(state[0])
        half = self.refine_half(self.up_to_half(quarter, half))
        return self.out(self.up_to_full(half, full)), state, [half, quarter]


@ARCHS.register
class IBCLN(Expert):
    """Two recurrent networks that alternately refine the transmission and the reflection.

    Maps N×3×H×W to a transmission and a reflection of the same shape.

    Args:
        width: Channels at the input size.
        rounds: The number of iterations.
    """

    side_multiple = 4
    smallest_side = 4
    published_short_side = 256
    published_domains = ("syn_zhang", "real89", "nature200")

    def __init__(self, width: Annotated[int, Field(ge=2)] = 64, rounds: PositiveInt = 3) -> None:
        super().__init__()
        self.rounds = rounds
        self.transmission = LayerNetwork(width)
        self.reflection = LayerNetwork(width)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.02 if name.endswith("weight") else 0)

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        transmission = lq
        reflection = torch.full_like(lq, 0.1)
        transmission_state = reflection_state = None
        extras: dict[str, list[Tensor]] = {"transmissions": [], "reflections": []}
        for _ in range(self.rounds):
            transmission, transmission_state, decoder_features = self.transmission(
                [lq, transmission, reflection], transmission_state
            )
            reflection, reflection_state, _ = self.reflection(
                [lq, transmission, reflection], reflection_state
            )
            extras["transmissions"].append(transmission)
            extras["reflections"].append(reflection)
        if self.training:
            half, quarter = decoder_features
            extras["smaller"] = [self.transmission.half_out(half), self.transmission.quarter_out(quarter)]
        return Prediction(transmission, reflection, extras)

    @classmethod
    def from_published(cls, checkpoints: Mapping[str, Any]) -> list[Published]:
        """Converts pairs of G_T and G_R checkpoints."""
        states = {
            file: rename_keys(contents, PUBLISHED_KEYS)
            for file, contents in checkpoints.items()
            if "conv_i.0.weight" in find_state_dict(contents)
        }
        # Both networks have the same keys, so only the file names distinguish them.
        transmission_files = [file for file in states if re.search(r"(?i)G_?T(?![a-z])[^/\\]*$", file)]
        reflection_files = [file for file in states if re.search(r"(?i)G_?R(?![a-z])[^/\\]*$", file)]
        matched_files = sorted(transmission_files + reflection_files)
        if len(transmission_files) != len(reflection_files) or matched_files != sorted(states):
            raise AdanecError(
                f"IBCLN needs two files, with G_T and G_R in their names, but got: {format_names(states)}."
            )
        networks = []
        for transmission_file, reflection_file in zip(transmission_files, reflection_files):
            state = concatenate_gate_weights(states[transmission_file], "transmission")
            state |= concatenate_gate_weights(states[reflection_file], "reflection")
            networks.append(Published(state, (transmission_file, reflection_file)))
        return networks


def concatenate_gate_weights(state: StateDict, prefix: str) -> StateDict:
    """Merges the authors' four LSTM gate convolutions in `state`, and returns its tensors under `prefix`."""
    weight = torch.cat([state.pop(f"conv_{gate}.0.weight") for gate in "ifgo"])
    state["gates_of_input.weight"], state["gates_of_memory.weight"] = weight.chunk(2, 1)
    state["gates_of_input.bias"] = torch.cat([state.pop(f"conv_{gate}.0.bias") for gate in "ifgo"])
    return {f"{prefix}.{key}": tensor for key, tensor in state.items()}
