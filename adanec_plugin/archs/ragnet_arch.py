"""RAGNet (Li et al., 2020). Its layers compute in BGR, as published; its input and output are RGB."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ..checkpoints.state_dicts import rename_keys
from ..ensemble.expert import Expert, Published
from ..ensemble.prediction import Prediction
from ..priors.base_prior import Features
from ..priors.vgg_prior import build_vgg_layers, extract_features
from ..registry import ARCHS
from .arch_util import build_conv, build_instance_norm, interleave_relu

# The last ReLU of each VGG-19 stage.
ENCODER_LAYERS = (3, 8, 17, 26, 35)
# Regular expressions that rename the authors' state-dict keys, applied in order.
PUBLISHED_KEYS = {
    r"^encoder\.features": "first_encoder",
    r"^Encoder_I\.encoder\.features": "photo_encoder",
    r"^Encoder_R\.encoder\.features": "reflection_encoder",
    **{f"^upz{stage + 1}": f"reflection_stages.{stage}" for stage in range(4)},
    **{f"^upy{stage + 1}": f"scene_stages.{stage}" for stage in range(4)},
    r"\.conv\.conv\.": ".body.",
    r"\.cv\.": ".masked_conv.",
    r"\.bn\.": ".norm.",
    r"mask_gene\.mask_conv0": "mask.0",
    r"mask_gene\.mask_conv1": "mask.2",
    r"^outzc\.conv": "reflection_out",
    r"^outTc\.conv": "scene_out",
}


def build_normalized_convs(in_channels: int, out_channels: int, conv_count: int) -> nn.Sequential:
    """Builds `conv_count` convolutions with instance norm and ReLU. Only the last changes the channels."""
    layers = nn.Sequential()
    for index in range(conv_count):
        channels = out_channels if index == conv_count - 1 else in_channels
        layers.extend(
            [build_conv(in_channels, channels), build_instance_norm(channels), nn.ReLU(inplace=True)]
        )
    return layers


def pad_to_match(skip: Tensor, x: Tensor) -> Tensor:
    """Zero-pads the upsampled `x` to the size of `skip`, which is larger by 1 along an odd side."""
    # The authors center `x`, rounding the top and left padding down, which gives 0.
    return F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))


class ReflectionStage(nn.Module):
    """A decoder stage of G_R: upsamples `x` by 2, concatenates `skip`, and applies convolutions."""

    def __init__(self, in_channels: int, out_channels: int, conv_count: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(in_channels, in_channels, 2, stride=2)
        self.body = build_normalized_convs(2 * in_channels, out_channels, conv_count)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.body(self.concatenate_maps(skip, pad_to_match(skip, self.up(x))))

    def concatenate_maps(self, *maps: Tensor) -> Tensor:
        """Concatenates along the channel axis. It is a method so that `acceleration` can override it."""
        return torch.cat(maps, 1)


class TransmissionStage(nn.Module):
    """A decoder stage of G_T, with the reflection-aware guidance (RAG) module.

    It subtracts the reflection's features from the input's, and applies a partial convolution under a
    predicted mask of where that difference is reliable.
    """

    def __init__(self, in_channels: int, out_channels: int, conv_count: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(in_channels, in_channels, 2, stride=2)
        self.mask = interleave_relu(build_conv(3 * in_channels, 3 * in_channels, 1))
        self.mask.extend([build_conv(3 * in_channels, 2 * in_channels, 1), nn.Sigmoid()])
        self.masked_conv = nn.Conv2d(2 * in_channels, 2 * in_channels, 3, padding=1, bias=False)
        self.norm = build_instance_norm(2 * in_channels)
        self.body = build_normalized_convs(2 * in_channels, out_channels, conv_count - 1)

    def compute_mask(self, *maps: Tensor) -> Tensor:
        """Predicts an N×2C×H×W mask in [0, 1] from three N×C×H×W feature maps."""
        return self.mask(torch.cat(maps, 1))

    def mask_difference(self, x: Tensor, lq_skip: Tensor, reflection_skip: Tensor, mask: Tensor) -> Tensor:
        """Concatenates `lq_skip - reflection_skip` with `x`, and multiplies the result by `mask`."""
        return torch.cat([lq_skip - reflection_skip, x], 1).mul_(mask)

    def forward(self, x: Tensor, lq_skip: Tensor, reflection_skip: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the N×out_channels×H×W features and the mask, for N×C×H/2×W/2 `x` and N×C×H×W skips."""
        x = pad_to_match(lq_skip, self.up(x))
        mask = self.compute_mask(x, lq_skip, reflection_skip)
        mask_mean = F.avg_pool2d(mask.mean(1, keepdim=True), 3, stride=1, padding=1)
        x = self.masked_conv(self.mask_difference(x, lq_skip, reflection_skip, mask))
        x = self.norm(x.div_(torch.where(mask_mean == 0, 1, mask_mean)))
        return self.body(x.relu_()), mask


@ARCHS.register
class RAGNet(Expert):
    """One U-Net estimates the reflection; a second removes it, guided by that estimate.

    Maps N×3×H×W to a transmission and a reflection of the same shape.

    Args:
        width: Channels of the first stage of the VGG-19 encoders.
    """

    smallest_side = 16
    # Each normalization amplifies the rounding errors of all the layers before it.
    sensitive_parts = (
        "first_encoder",
        "reflection_stages",
        "photo_encoder",
        "reflection_encoder",
        "scene_stages.0",
        "scene_stages.1",
    )
    published_short_side = 300
    published_domains = ("syn_ceil", "real89")

    def __init__(self, width: PositiveInt = 64) -> None:
        super().__init__()
        # Each is (in_channels, out_channels, conv_count).
        stage_arguments = [
            (8 * width, 4 * width, 4),
            (4 * width, 2 * width, 4),
            (2 * width, width, 2),
            (width, width, 2),
        ]
        # G_R, which estimates the reflection.
        self.first_encoder = build_vgg_layers(width)
        self.reflection_stages = nn.ModuleList(ReflectionStage(*arguments) for arguments in stage_arguments)
        self.reflection_out = build_conv(width, 3, 1)
        # G_T, which estimates the transmission.
        self.photo_encoder = build_vgg_layers(width)
        self.reflection_encoder = build_vgg_layers(width)
        self.scene_stages = nn.ModuleList(TransmissionStage(*arguments) for arguments in stage_arguments)
        self.scene_out = build_conv(width, 3, 1)

    def estimate_reflection(self, lq: Tensor) -> Tensor:
        """Runs G_R. `lq` and the result are N×3×H×W in BGR order."""
        *skips, x = extract_features(self.first_encoder, lq, ENCODER_LAYERS).values()
        for stage in self.reflection_stages:
            x = stage(x, skips.pop())
        return self.reflection_out(x).sigmoid()

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        lq = lq.flip(1)
        reflection = self.estimate_reflection(lq)
        *lq_skips, x = extract_features(self.photo_encoder, lq, ENCODER_LAYERS).values()
        reflection_skips = list(
            extract_features(self.reflection_encoder, reflection, ENCODER_LAYERS[:-1]).values()
        )
        masks = []
        for stage in self.scene_stages:
            x, mask = stage(x, lq_skips.pop(), reflection_skips.pop())
            if self.training:
                masks.append(mask)
        transmission = self.scene_out(x).sigmoid()
        return Prediction(transmission.flip(1), reflection.flip(1), {"masks": masks})

    @classmethod
    def from_published(cls, checkpoints: Mapping[str, Any]) -> list[Published]:
        """Converts RAGNet checkpoints, without their BatchNorm buffers, which instance norm does not use."""
        buffer_names = ("running_mean", "running_var", "num_batches_tracked")
        networks = []
        for file, contents in checkpoints.items():
            if "GR_state" not in contents:
                continue
            state = rename_keys(contents["GR_state"], PUBLISHED_KEYS)
            state |= rename_keys(contents["GT_state"], PUBLISHED_KEYS)
            state = {key: tensor for key, tensor in state.items() if not key.endswith(buffer_names)}
            networks.append(Published(state, (file,)))
        return networks
