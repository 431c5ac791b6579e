"""RDNet (Zhao, Li, Hu and Guo, CVPR 2025), as published and as retrained in the XReflection toolbox."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..checkpoints.downloads import Download
from ..checkpoints.state_dicts import StateDict, find_state_dict, rename_keys, select_prefix
from ..ensemble.expert import Expert, Published
from ..ensemble.prediction import Prediction
from ..priors.base_prior import Features, Prior
from ..priors.cache import Taps, build_taps
from ..registry import ARCHS
from ..utils.errors import AdanecError, format_names
from .arch_util import ChannelNorm, build_conv
from .gated_blocks import NAFBlock, PixelShuffle

LevelDepths = Annotated[tuple[PositiveInt, ...], Field(min_length=4, max_length=4)]
# The minimum magnitude of `Level.alpha`, which keeps a column invertible.
MIN_ALPHA = 1e-3
INITIAL_BLOCK_SCALE = 1e-6
UNUSED_KEY_PREFIXES = ("stem_comp.", "decoder_blocks.0.", "decoder_blocks.1.", "classifier.")
# The authors' names of the layers of a `NAFBlock`.
PUBLISHED_BLOCK_KEYS = {
    "norm1": "mix.norm",
    "conv1": "mix.expand",
    "conv2": "mix.local",
    r"sca\.1": "mix.attention",
    "conv3": "mix.project",
    "norm2": "feed.norm",
    "conv4": "feed.expand",
    "conv5": "feed.project",
    "beta": "mix.scale",
    "gamma": "feed.scale",
}
# Regular expressions that rename the authors' state-dict keys, applied in order.
PUBLISHED_KEYS = {
    r"^baseball_adapter": "adapters",
    r"^baseball\.patch_embed": "focal.stem",
    r"^baseball\.norm": "focal_norms.",
    **{
        rf"^baseball\.layers\.{stage}\.downsample": f"focal.layers.{stage + 1}.downsample"
        for stage in range(3)
    },
    r"^baseball\.(.*)\.gamma_(\d)": r"focal.\1.ls\2.gamma",
    r"^baseball\.(.*)\.norm(\d)": r"focal.\1.norm\2_post",
    r"^baseball\.": "focal.",
    r"^subnet(\d)\.alpha(\d)": r"columns.\1.\2.alpha",
    r"^subnet(\d)\.level(\d)": r"columns.\1.\2",
    r"fusion\.|\.channel_reschedule": "",
    r"^decoder_blocks(\.2)?": "decoder",
    **{rf"^decoder\.proj_layers\.{n}": f"branches.{n // 3}.projections.{n % 3}" for n in range(6)},
    **{rf"^decoder\.normal_layers\.{n}\.0": f"branches.{n // 3}.blocks.{n % 3}" for n in range(6)},
    r"^decoder\.projback_(shit_)?2": "branches.1.out",
    r"^decoder\.projback_(shit)?": "branches.0.out",
    **{
        rf"^((columns|branches).*blocks\.\d+)\.{pattern}": rf"\1.{replacement}"
        for pattern, replacement in PUBLISHED_BLOCK_KEYS.items()
    },
}


@ARCHS.register
class RDNetClassifier(Prior):
    """A ConvNeXt-S that estimates, for each color channel, the a and b of input ≈ a·transmission + b.

    It has no arguments. Its only layer maps N×3×H×W to N×6×1×1.
    """

    name = "rdnet-classifier"
    channels = (6,)
    default_layers = (0,)
    sensitive_parts = ("model", "head")
    offline_help = (
        "Set priors.rdnet-classifier to the path of cls_model.pth or of XReflection's RDNet checkpoint."
    )

    def __init__(self) -> None:
        import timm

        super().__init__()
        self.model = timm.create_model("convnext_small", num_classes=0)
        self.head = nn.Linear(768, 6)

    def found_in(self, contents: Mapping[str, Any]) -> StateDict:
        state = find_state_dict(contents, "icnn")
        return super().found_in(select_prefix("classifier.", state) or state)

    def forward(self, images: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        resized = F.interpolate(images, (224, 224), mode="bilinear", align_corners=True)
        return {0: self.head(self.model(resized))[..., None, None]}


class StarReLU(nn.Module):
    """The activation `scale * relu(x)² + bias`, with two learned scalars."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * x.relu().square() + self.bias


class Level(nn.Module):
    """One level of a reversible column: `blocks(down(finer) + up(coarser)) + alpha * previous`.

    Args:
        width: Channels of this level.
        depth: The number of blocks.
        downsamples_finer: False at the finest level, where `finer` has this level's shape already.
        uses_coarser: False in the first column and at the coarsest level, which ignore `coarser`.
    """

    def __init__(self, width: int, depth: int, downsamples_finer: bool, uses_coarser: bool) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full((1, width, 1, 1), 0.5))
        self.down = (
            nn.Sequential(nn.Conv2d(width // 2, width, 2, stride=2), ChannelNorm(width))
            if downsamples_finer
            else nn.Identity()
        )
        upsample = nn.Upsample(scale_factor=2, mode="bilinear")
        self.up = (
            nn.Sequential(build_conv(2 * width, width, 1), ChannelNorm(width), upsample)
            if uses_coarser
            else None
        )
        self.blocks = nn.Sequential(*(NAFBlock(width, 4 * width, INITIAL_BLOCK_SCALE) for _ in range(depth)))

    def forward(self, previous: Tensor, finer: Tensor, coarser: Tensor | None) -> Tensor:
        """Returns this level's new N×width×h×w feature map.

        Args:
            previous: This level's feature map from the previous column.
            finer: The next finer level's feature map from this column.
            coarser: The next coarser level's feature map from the previous column.
        """
        clamped_alpha = self.alpha.sign() * self.alpha.abs().clamp(min=MIN_ALPHA)
        x = self.down(finer)
        if self.up is not None:
            x = x + self.up(coarser)
        residual = self.blocks(x)
        # A straight-through estimator: the value is clamped, and the gradient is not.
        alpha = self.alpha + (clamped_alpha - self.alpha).detach()
        return torch.addcmul(residual, alpha, previous)


class Column(nn.ModuleList):
    """A list of `Level` modules, which update the feature pyramid from the finest level to the coarsest."""

    def forward(self, embedding: Tensor, *pyramid: Tensor) -> tuple[Tensor, ...]:
        """Returns the updated `pyramid`. `embedding` is the finest level's `finer` input."""
        outputs = [embedding]
        for level, previous, coarser in zip(self, pyramid, [*pyramid[1:], None]):
            outputs.append(level(previous, outputs[-1], coarser))
        return tuple(outputs[1:])


class Branch(nn.Module):
    """The hierarchy decoder: maps a feature pyramid to the N×3×H×W residual to subtract from the input.

    Args:
        widths: Channels of the four pyramid levels, from the finest to the coarsest.
        use_gelu: If True, each projection ends with a GELU.
    """

    def __init__(self, widths: Sequence[int], use_gelu: bool) -> None:
        super().__init__()
        decoder_widths = widths[2::-1]
        self.projections = nn.ModuleList()
        for width in decoder_widths:
            projection = nn.Sequential(build_conv(2 * width, width, 1), ChannelNorm(width))
            if use_gelu:
                projection.append(nn.GELU())
            self.projections.append(projection)
        self.blocks = nn.ModuleList(NAFBlock(width, width, INITIAL_BLOCK_SCALE) for width in decoder_widths)
        self.out = nn.Sequential(build_conv(widths[0], 12, 1), PixelShuffle())

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        x = pyramid[3]
        for projection, block, skip in zip(self.projections, self.blocks, pyramid[2::-1]):
            x = F.interpolate(projection(x), scale_factor=2, mode="bilinear", align_corners=True)
            x = block(x)
            x = x * skip
        return self.out(x)


def build_focalnet(width: int, depths: Sequence[int]) -> Any:
    """Builds timm's FocalNet-L as in the detector: a stride-2 stem, averaged contexts and no final norm."""
    import timm

    arguments = {"embed_dim": width, "depths": depths, "num_classes": 0, "drop_path_rate": 0.3}
    network: Any = timm.models.focalnet.FocalNet(
        focal_levels=(4,) * 4,
        focal_windows=(3,) * 4,
        use_post_norm=True,
        use_overlap_down=True,
        layerscale_value=1e-4,
        normalize_modulator=True,
        **arguments,  # type: ignore[arg-type]
    )
    network.stem.proj.stride = (2, 2)
    network.stem.proj.padding = (3, 3)
    network.norm = nn.Identity()
    for layer in network.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.eps = 1e-5
    return network


def convert_state_dict(published_state: StateDict) -> StateDict:
    """Renames the authors' keys to those of `RDNet`, and drops the unused ones."""
    state = {
        key: tensor for key, tensor in published_state.items() if not key.startswith(UNUSED_KEY_PREFIXES)
    }
    state = rename_keys(state, PUBLISHED_KEYS)
    # The authors' linear layers are 1×1 convolutions here, except in the prompt generator.
    return {
        key: tensor[..., None, None] if tensor.ndim == 2 and "prompt" not in key else tensor
        for key, tensor in state.items()
    }


@ARCHS.register
class RDNet(Expert):
    """Reversible columns that refine a FocalNet's feature pyramid, prompted by the transmission rate.

    Maps N×3×H×W to a transmission and a reflection of the same shape.

    Args:
        width: Channels of the finest level, at half the input size. Each deeper level has twice as many.
        columns: The number of columns.
        depths: Blocks of each level of a column.
        focal_width: Channels of the FocalNet's first stage.
        focal_depths: Blocks of each FocalNet stage.
        toolbox: If True, follows XReflection, the authors' toolbox: the two decoders are swapped, and new
            layers keep PyTorch's default initialization.
        prior: The `type`, arguments and `layers` of the prompt's prior; by default `RDNetClassifier`.
    """

    side_multiple = smallest_side = 16
    sensitive_parts = ("prompt", "adapters", "columns", "branches", "focal.layers.0", "focal.layers.1")
    published_short_side = 416
    published_download = Download(
        "https://checkpoints.mingjia.li/rdnet-26.4849.ckpt",
        "XReflection's retraining of RDNet (Zhao, Li, Hu and Guo), 3.5 GB, not the paper's weights. "
        "We know of no license for it; see github.com/hainuo-wang/XReflection for its terms.",
    )

    def __init__(
        self,
        width: Annotated[int, Field(ge=2, multiple_of=2)] = 64,
        columns: PositiveInt = 4,
        depths: LevelDepths = (2, 2, 4, 2),
        focal_width: PositiveInt = 192,
        focal_depths: LevelDepths = (2, 2, 18, 2),
        toolbox: bool = False,
        prior: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.priors = build_taps([prior]) if prior else {"0": Taps(RDNetClassifier.__name__)}
        # The index in `branches` of the transmission's decoder.
        self.transmission_branch_index = 0 if toolbox else 1
        widths = [width * 2**level for level in range(4)]
        prior_channels = self.priors["0"].channels[-1]
        self.prompt = nn.Sequential(
            nn.Linear(prior_channels, 512), StarReLU(), nn.Linear(512, width), StarReLU()
        )
        self.columns = nn.ModuleList(
            Column(
                Level(
                    widths[level],
                    depths[level],
                    downsamples_finer=level > 0,
                    uses_coarser=column > 0 and level < 3,
                )
                for level in range(4)
            )
            for column in range(columns)
        )
        self.branches = nn.ModuleList([Branch(widths, use_gelu=True), Branch(widths, use_gelu=False)])
        if not toolbox:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                    nn.init.normal_(layer.weight, std=0.02)
                    nn.init.zeros_(layer.bias)
        self.focal = build_focalnet(focal_width, focal_depths)
        self.focal_norms = nn.ModuleList(ChannelNorm(focal_width * 2**stage, eps=1e-5) for stage in range(4))
        # One adapter for the stem, and one for each stage.
        self.adapters = nn.ModuleList(
            build_conv(focal_width * 2**level, widths[level], 1) for level in (0, 0, 1, 2, 3)
        )

    def decode_layers(self, lq: Tensor, pyramid: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Decodes a column's feature `pyramid` to the N×3×H×W transmission and reflection."""
        outputs = [lq - branch(pyramid) for branch in self.branches]
        return outputs[self.transmission_branch_index], outputs[1 - self.transmission_branch_index]

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        x = self.focal.stem(lq)
        embedding = self.adapters[0](x)
        prompt = self.prompt(features["0"][-1].flatten(2).mean(2))
        embedding = embedding * prompt[..., None, None]
        pyramid = []
        for stage, norm, adapter in zip(self.focal.layers, self.focal_norms, self.adapters[1:]):
            x = stage(x)
            pyramid.append(adapter(norm(x)))
        if not self.training:
            for column in self.columns:
                pyramid = column(embedding, *pyramid)
            return Prediction(*self.decode_layers(lq, pyramid))
        # The loss supervises the output of every column.
        extras: dict[str, list[Tensor]] = {"transmissions": [], "reflections": []}
        for column in self.columns:
            # Gradient checkpointing saves the memory that the authors save by inverting the column.
            pyramid = checkpoint(column, embedding, *pyramid, use_reentrant=False)
            transmission, reflection = self.decode_layers(lq, pyramid)
            extras["transmissions"].append(transmission)
            extras["reflections"].append(reflection)
        return Prediction(transmission, reflection, extras)

    @classmethod
    def from_published(cls, checkpoints: Mapping[str, Any]) -> list[Published]:
        """Converts RDNet checkpoints. focal.pth gives an untrained RDNet over that pretrained FocalNet."""
        states = {file: find_state_dict(contents, "icnn") for file, contents in checkpoints.items()}
        classifier_files = [
            file for file, state in states.items() if "model.stages.2.blocks.26.gamma" in state
        ]
        networks = []
        for file, state in states.items():
            files = (file, *classifier_files)
            if "decoder_blocks.projback_shit.0.weight" in state:
                # XReflection's checkpoint includes the classifier.
                networks.append(Published(convert_state_dict(state), (file,), {"toolbox": True}))
            elif "subnet0.alpha0" in state:
                networks.append(Published(convert_state_dict(state), files))
            elif "layers.0.blocks.0.modulation.f.weight" in state:
                focal_state = convert_state_dict({f"baseball.{key}": tensor for key, tensor in state.items()})
                networks.append(Published(cls().state_dict() | focal_state, files, trained=False))
        if classifier_files and not networks:
            raise AdanecError(
                f"{format_names(classifier_files)} contains only RDNet's classifier; give rdnet.pth with it."
            )
        return networks
