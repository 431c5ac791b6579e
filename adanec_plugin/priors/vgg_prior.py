"""VGG-19's convolutional layers, numbered as in torchvision's `features`."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from ..checkpoints.downloads import Download
from ..checkpoints.state_dicts import StateDict, rename_keys
from ..registry import ARCHS
from ..utils.errors import AdanecError
from .base_prior import Prior

# The channel count and the convolution count of each stage.
STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))
DEEPEST_LAYER = 30
# torchvision publishes the first eight digits of the SHA-256, in the file name.
TORCHVISION_WEIGHTS = Download(
    "https://download.pytorch.org/models/vgg19-dcbb9e9d.pth",
    "torchvision's VGG-19, trained on ImageNet, 548 MB.",
    "dcbb9e9d",
)
# The output channel count of each layer.
CHANNELS = [channels for channels, conv_count in STAGES for _ in range(2 * conv_count + 1)]
# XReflection's two naming schemes for the convolutions: by layer index, and by stage and index in the stage.
EMBEDDED_KEYS = {r".*vgg_pretrained_features": "features"} | {
    rf".*vgg_net\.conv{stage + 1}_{index + 1}": f"features.{first_layer + 2 * index}"
    for stage, first_layer in enumerate((0, 5, 10, 19, 28))
    for index in range(STAGES[stage][1])
}


def build_vgg_layers(width: int = 64) -> nn.Sequential:
    """Builds VGG-19's `features` without the last pooling layer, with `width` channels in stage 1."""
    layers = nn.Sequential()
    in_channels = 3
    for channels, conv_count in STAGES:
        for _ in range(conv_count):
            out_channels = channels * width // 64
            layers.extend([nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(inplace=True)])
            in_channels = out_channels
        layers.append(nn.MaxPool2d(2))
    return layers[:-1]


def extract_features(layers: nn.Sequential, x: Tensor, indices: Collection[int]) -> dict[int, Tensor]:
    """Returns the outputs of `layers` at `indices` for N×3×H×W `x`. Deeper layers are not run."""
    features = {}
    for index, layer in zip(range(max(indices, default=-1) + 1), layers):
        x = layer(x)
        if index in indices:
            # The ReLU after a convolution would overwrite its output in place.
            features[index] = x.clone() if isinstance(layer, nn.Conv2d) else x
    return features


@ARCHS.register
class FrozenVGG19(Prior):
    """torchvision's ImageNet VGG-19, with layers indexed as in `features`. It does not normalize its input.

    Args:
        deepest: The index of the last layer to keep.
    """

    name = "vgg19"
    default_layers = (11, 20, 29)
    offline_help = (
        f"Download {TORCHVISION_WEIGHTS.url} and set the `vgg` option to it (--vgg for `adanec import`)."
    )

    def __init__(self, deepest: Annotated[int, Field(ge=0, le=35)] = DEEPEST_LAYER) -> None:
        super().__init__()
        self.features = build_vgg_layers()[: deepest + 1]
        self.channels = CHANNELS[: deepest + 1]

    def found_in(self, contents: Mapping[str, Any]) -> StateDict:
        """Also finds the weights in the checkpoint of a network that was trained with a VGG loss."""
        state = contents.get("state_dict", contents)
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        return super().found_in(rename_keys(tensors, EMBEDDED_KEYS))

    def download(self, sha256: str | None = None) -> StateDict:
        try:
            path = TORCHVISION_WEIGHTS.fetch_file()
        except AdanecError as error:
            raise AdanecError(f"{error} {self.offline_help}") from None
        return self.read(path)

    def forward(self, images: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        return extract_features(self.features, images, layers)
