"""The options under `sets` and `datasets`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    model_validator,
)

from .base import (
    Fraction,
    Mix,
    Name,
    Positive,
    Section,
    Side,
    Split,
    UserPath,
    UserPaths,
    ensure_list,
    validate_ascending,
)

Layout = Literal[
    "layers", "input_gt", "lq_gt", "nature_train", "nature_test", "pools", "sir2", "ceilnet", "photos"
]
# Protocol -> (maximum short side, the method that downsamples larger images).
PROTOCOLS = {"errnet": (512, "bicubic"), "ragnet": (300, "bilinear")}


class SourceOptions(Section):
    """The location and the selection of images on disk."""

    root: UserPaths
    """The directory or packed LMDB. If this is a list, the first path that exists is used."""
    layout: Annotated[list[Layout], BeforeValidator(ensure_list)] = []
    """The accepted layouts, in order of preference. If empty, the layout is detected."""
    names: UserPath | list[str] | None = None
    """Use only these images: a list of names, or a file with one name per line."""
    exclude: UserPath | list[str] | None = None
    """The images to exclude, in the format of `names`. A name that matches no image is an error."""
    split: Split = (0, 1)
    """The fractional range to use, of a deterministic shuffle of the names: `[0, 0.8]` and `[0.8, 1]` are
    disjoint."""
    origin: str = ""
    """Download instructions, which are shown if the dataset is missing."""


class SetOptions(SourceOptions):
    """One entry of `sets`. It is synthetic if it has `synthesis`."""

    domain: Name | None = None
    """The domain, and so the expert, that this set belongs to. Defaults to the set's name."""
    aligned: bool = True
    """Whether the ground truth is pixel-aligned with the input."""
    synthesis: str | None = None
    """The method that blends a transmission with a reflection; [Data](data.md#synthesis) lists the names."""
    reflections: SourceOptions | None = None
    """For `cut` and `blend_transplant`, the real pairs to extract reflections from. For other batched
    syntheses, the reflection source images."""
    blur: Annotated[tuple[Positive, Positive], AfterValidator(validate_ascending)] | None = None
    """The range of the reflection's Gaussian σ. Overrides the default of the synthesis."""
    glass: tuple[Fraction, Fraction, Fraction] | None = None
    """With `synthesis`: the RGB gains of tinted glass, by which each input is multiplied."""
    clear_share: Fraction = 0.2
    """The fraction of `physical`, `camera` and `cut` samples that have no reflection."""
    centre_crop: Side | None = None
    """With an unbatched `synthesis`: crop each source image to a central square of this size."""
    repeat: Annotated[int, Field(ge=1, le=1000)] = 1
    """The number of samples per image, each with its own crop and blend."""


class RegisteredSetOptions(BaseModel):
    """An entry of `sets` with a `type`: a dataset in BasicSR's registry, which receives the other keys."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    type: str
    """A registered dataset, such as `PairedImageDataset`. Its items contain the whole images `lq` and `gt`,
    as RGB in [0, 1]."""
    domain: Name | None = None
    """As in `sets.<name>`."""
    aligned: bool = True
    """As in `sets.<name>`."""
    repeat: Annotated[int, Field(ge=1, le=1000)] = 1
    """As in `sets.<name>`."""


def get_set_tag(values: Any) -> str:
    """Returns the discriminator tag of `AnySetOptions` for one entry of `sets`."""
    # `format_validation_error` omits tags in brackets from its messages.
    is_registered = "type" in values if isinstance(values, dict) else isinstance(values, RegisteredSetOptions)
    return "[registered]" if is_registered else "[files]"


AnySetOptions = Annotated[
    Annotated[SetOptions, Tag("[files]")] | Annotated[RegisteredSetOptions, Tag("[registered]")],
    Discriminator(get_set_tag),
]


class TrainingDataOptions(Section):
    """`datasets.train`: sampling and augmentation."""

    mix: Mix
    """Set name → integer sampling ratio."""
    mix_steps: list[tuple[PositiveInt, Mix]] = []
    """`[iteration, mix]` pairs: the mix that applies after that iteration."""
    split: Split = (0, 1)
    """The fractional range of each set to train on."""
    crop: Side = 224
    """The height and width of a training crop, in pixels."""
    short_side: Annotated[tuple[Side, Side], AfterValidator(validate_ascending)] = (224, 448)
    """The range of the random size that an image's short side is resized to before cropping."""
    stretch_synthetic: bool = False
    """Resize the source images of a synthetic sample to the crop size instead of cropping them."""
    flip: bool = True
    """Flip samples horizontally with probability 0.5."""
    use_rot: bool = False
    """Flip samples vertically and transpose them, each with probability 0.5, as BasicSR does."""
    turn: bool = False
    """Rotate samples by a multiple of 90° with probability 0.5, without changing the image size, as DSRNet
    and its successors do."""
    colour_jitter: Fraction = 0
    """The strength of the random exposure and white balance changes, in stops."""
    views: PositiveInt | None = None
    """Limit each image to this many fixed augmentations, which do not depend on the seed. Required by
    `train.store`."""
    on_device: bool = False
    """Store the decoded images on the training device, and crop and blend each batch there. Synthetic sets
    require a batched synthesis."""
    batch_size_per_gpu: PositiveInt = 1
    """Samples per process and micro-batch."""
    num_worker_per_gpu: Literal["auto"] | NonNegativeInt = "auto"
    """The number of data loader workers. It does not affect the samples. `auto` is 0 with `on_device`, 2 on a
    CPU, and on a GPU this process's share of the cores, up to 8."""

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        if not all(sum(mix.values()) for mix in self.mixes):
            raise ValueError("`mix` and each mix in `mix_steps` need at least one positive ratio")
        if self.short_side[0] < self.crop:
            raise ValueError(f"crop={self.crop} exceeds the minimum short_side={self.short_side[0]}")
        for option in ("stretch_synthetic", "turn", "views"):
            if self.on_device and getattr(self, option):
                raise ValueError(f"on_device does not support {option}={getattr(self, option)}")
        return self

    @property
    def mixes(self) -> list[dict[str, int]]:
        return [self.mix, *(mix for _, mix in self.mix_steps)]

    @property
    def set_names(self) -> list[str]:
        return list(dict.fromkeys(name for mix in self.mixes for name, ratio in mix.items() if ratio))


class ScoringDataOptions(Section):
    """`datasets.val_<set>` and `datasets.test_<set>`. `null` removes an entry inherited from `_base_`."""

    protocol: Literal["native", "errnet", "ragnet", "multiple32"] | None = None
    """The resizing and rounding protocol; [Reproducing](reproducing.md#protocols) defines them."""
    short_side: Side | Literal["native"] | None = None
    """Downsample larger images to this short side. Overrides that of `protocol`; at least one of the two is
    required."""
    resize: Literal["bicubic", "bilinear", "antialiased"] | None = None
    """The resampling method: OpenCV's bicubic (the default, as in ERRNet), OpenCV's bilinear (as in RAGNet),
    or Pillow's antialiased bicubic."""
    split: Split = (0, 1)
    """The fractional range of the set to evaluate."""
    limit: PositiveInt | None = None
    """Evaluate only this many images, from the start of the set."""

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        if not (self.protocol or self.short_side):
            raise ValueError("resizing affects the metrics, so set `protocol` or `short_side`")
        return self

    @property
    def side(self) -> int | None:
        """The maximum short side, or None for the native resolution."""
        if self.short_side:
            return None if self.short_side == "native" else self.short_side
        return PROTOCOLS[self.protocol][0] if self.protocol in PROTOCOLS else None

    @property
    def method(self) -> str:
        """The resampling method."""
        if self.resize:
            return self.resize
        return PROTOCOLS[self.protocol][1] if self.protocol in PROTOCOLS else "bicubic"

    @property
    def name(self) -> str:
        """The protocol name that is recorded with the scores."""
        if self.protocol:
            side, method = PROTOCOLS.get(self.protocol, (None, self.method))
            return self.protocol if self.side in (side, None) and self.method == method else "custom"
        if (self.side, self.method) == PROTOCOLS["errnet"]:
            return "errnet"
        return "custom" if self.side else "native"


class DatasetsOptions(BaseModel):
    """`datasets`: `train`, and any number of `val_<set>` and `test_<set>`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, ScoringDataOptions | None] = Field(init=False)

    train: TrainingDataOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def reject_unknown_phases(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key, entry in values.items():
            if key != "train" and not str(key).startswith(("val_", "test_")):
                raise ValueError(
                    f"'{key}' must be 'train', 'val_<set>' or 'test_<set>', for an entry of `sets`"
                )
            if isinstance(entry, dict) and "type" in entry:
                raise ValueError(f"describe the dataset of '{key}' under `sets`, and name it here")
        return values

    def get_scored_sets(self, phase: str) -> dict[str, ScoringDataOptions]:
        """Returns set name -> evaluation options, for the keys `<phase>_<set>` that are not null."""
        prefix = f"{phase}_"
        return {
            key.removeprefix(prefix): scoring
            for key, scoring in self.__pydantic_extra__.items()
            if key.startswith(prefix) and scoring
        }
