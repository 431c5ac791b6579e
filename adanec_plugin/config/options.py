"""The top-level options, with one schema per stage type. docs/options.md is generated from this package."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    model_validator,
)

from ..utils.errors import suggest_name
from .base import ModelPaths, Name, Section, Side, TypedOptions, UserPath
from .data import AnySetOptions, DatasetsOptions, ScoringDataOptions, SetOptions, TrainingDataOptions
from .testing import TestOptions, ValidationOptions
from .training import LoggerOptions, PathOptions, TrainingOptions


def get_prior_files(options: Any) -> dict[str, Path]:
    """Returns prior name -> weights file, from a stage or parsed arguments. `vgg` is `priors.vgg19`."""
    files = dict(getattr(options, "priors", {}))
    if options.vgg:
        files["vgg19"] = options.vgg
    return files


class PoolStage(Section):
    """A pipeline stage that aggregates several tests, such as the folds of a cross-validation."""

    name: Name
    """The output directory name under `results/`."""
    pool: Annotated[list[Name], Field(min_length=1)]
    """The names of the test stages. The scores of an image that occurs in several of them are averaged."""
    output_root: UserPath = Path()
    """As at the top level."""

    @property
    def directory(self) -> Path:
        return self.output_root / "results" / self.name


class Options(Section):
    """The top-level options that all of the plugin's model types share."""

    name: Name
    """The run's directory name under `experiments/` or `results/`."""
    model_type: str
    """The stage type: `AdanecExpertModel` (a joint network or an expert), `AdanecRouterModel`,
    `AdanecClassifierModel`, `AdanecTestModel`, or a registered subclass of one."""
    manual_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of the initial weights and of all training samples."""
    num_gpu: Literal["auto", 0, 1] = "auto"
    """GPUs per process. For multi-GPU training, start one process per GPU with torchrun."""
    data_root: UserPath = Path("datasets")
    """The value of `$data_root` in paths."""
    output_root: UserPath = Path()
    """The parent directory of `experiments/` and `results/`, and the value of `$output_root` in paths."""
    packed_root: UserPath | None = None
    """The output directory of `adanec data pack`. A set that has an LMDB there is read from it."""
    variables: dict[str, str] = {}
    """Name → the value that replaces `$name` or `${name}` in any string."""
    vgg: UserPath | None = None
    """The path of torchvision's VGG-19 weights. If `null`, they are downloaded on demand."""
    priors: dict[str, UserPath] = {}
    """Prior name, such as `dinov2-small` → a local weights file to use instead of the download."""
    short_side: Side | None = None
    """The short side at which `adanec remove` runs the trained model. If `null`, that of the pretrained
    network, or else the native resolution. Experts with different short sides keep their own."""
    sets: dict[Name, AnySetOptions] = {}
    """Set name → dataset definition. Only the sets that `datasets` uses must exist on disk."""
    datasets: DatasetsOptions
    """`train`, and any number of `val_<set>` and `test_<set>`."""
    network_g: TypedOptions | None = None
    """The backbone: `type` and its arguments. Defaults to the architecture of `path.pretrain_network_g`. A
    router stage reads each backbone from its expert's model file."""
    network_d: TypedOptions | None = None
    """The discriminator."""
    router: TypedOptions = {"type": "RTAW"}
    """The router or the domain classifier."""
    experts: dict[Name, ModelPaths] | ModelPaths | None = None
    """Router stage: domain → the expert's model file, in order; or a list of model files, all of whose
    experts are used."""
    path: PathOptions = PathOptions()
    """See `path`."""
    train: TrainingOptions | None = None
    """See `train`."""
    val: ValidationOptions = ValidationOptions()
    """See `val`."""
    test: TestOptions | None = None
    """See `test`."""
    logger: LoggerOptions = LoggerOptions()
    """See `logger`."""

    is_train: ClassVar[bool] = True
    # Whether the stage's network removes reflections. False for the domain classifier.
    uses_restoration_loss: ClassVar[bool] = True
    # The options that the stage's result depends on, in addition to its data and input files.
    identity_keys: ClassVar[set[str]]
    # The file that a finished stage has written, relative to `directory`.
    result_file: ClassVar[str]

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        for key, value in self.required_options.items():
            if not value:
                raise ValueError(f"{self.model_type} needs the option '{key}'")
        for name in self.set_names:
            if name not in self.sets:
                suggestion = suggest_name(name, self.sets)
                raise ValueError(f"`datasets` uses '{name}', which is not defined in `sets`. {suggestion}")
        if self.logger.wandb and not self.logger.use_tb_logger:
            raise ValueError("logger.wandb needs logger.use_tb_logger")
        if self.is_train and self.training.store and not self.training_data.views:
            raise ValueError("train.store needs datasets.train.views, which bounds the cache size")
        if self.is_train and self.training.gan and self.training.gan.weight and not self.network_d:
            raise ValueError("train.gan needs the option 'network_d'")
        return self

    @property
    def required_options(self) -> dict[str, object]:
        """Option name -> value, for the options that this stage requires."""
        return {"train": self.train, "datasets.train": self.datasets.train}

    @property
    def model_files(self) -> dict[str, list[Path]]:
        """Option name -> the model files or checkpoints that this stage loads."""
        files = {}
        if self.path.pretrain_network_g:
            files["path.pretrain_network_g"] = self.path.pretrain_network_g
        if self.path.pretrain_network_d:
            files["path.pretrain_network_d"] = [self.path.pretrain_network_d]
        return files

    @property
    def prior_options(self) -> dict[str, Path]:
        """Option name -> the weights file of a prior."""
        files = {f"priors.{name}": file for name, file in self.priors.items()}
        if self.vgg:
            files["vgg"] = self.vgg
        return files

    @property
    def training(self) -> TrainingOptions:
        assert self.train
        return self.train

    @property
    def training_data(self) -> TrainingDataOptions:
        assert self.datasets.train
        return self.datasets.train

    @property
    def scored_sets(self) -> dict[str, ScoringDataOptions]:
        return self.datasets.get_scored_sets("val" if self.is_train else "test")

    @property
    def set_names(self) -> list[str]:
        train_names = self.training_data.set_names if self.is_train else []
        return list(dict.fromkeys([*train_names, *self.scored_sets]))

    def get_domain(self, name: str) -> str:
        """Returns the domain of the set `name`."""
        return self.sets[name].domain or name

    @property
    def domains(self) -> list[str]:
        return list(dict.fromkeys(map(self.get_domain, self.training_data.set_names)))

    @property
    def directory(self) -> Path:
        return self.output_root / ("experiments" if self.is_train else "results") / self.name

    def locate_set(self, name: str) -> AnySetOptions:
        """Returns the options of the set `name`, with its LMDB under `packed_root` as the first `root`."""
        settings = self.sets[name]
        if not (self.packed_root and isinstance(settings, SetOptions)):
            return settings
        return settings.model_copy(update={"root": [self.packed_root / f"{name}.lmdb", *settings.root]})


class ExpertStage(Options):
    """The options of `AdanecExpertModel`, which trains a joint network or one expert."""

    identity_keys = {"manual_seed", "train", "val", "short_side", "network_g", "network_d"}
    result_file = "models/final.safetensors"

    @property
    def required_options(self) -> dict[str, object]:
        return super().required_options | {"network_g": self.network_g or self.path.pretrain_network_g}


class RouterStage(Options):
    """The options of `AdanecRouterModel`, which trains a router over frozen experts."""

    identity_keys = {"manual_seed", "train", "val", "short_side", "router", "network_d"}
    result_file = ExpertStage.result_file

    @property
    def required_options(self) -> dict[str, object]:
        return super().required_options | {"experts": self.experts}

    @property
    def model_files(self) -> dict[str, list[Path]]:
        if isinstance(self.experts, dict):
            return {f"experts.{name}": paths for name, paths in self.experts.items()} | super().model_files
        return {"experts": self.experts or []} | super().model_files


class ClassifierStage(Options):
    """The options of `AdanecClassifierModel`, which trains a domain classifier."""

    uses_restoration_loss = False
    identity_keys = {"manual_seed", "train", "router"}
    result_file = "domain_gap.json"

    @property
    def required_options(self) -> dict[str, object]:
        return super().required_options | {"datasets.val_<set>": self.scored_sets}


class TestStage(Options):
    """The options of `AdanecTestModel`, which evaluates trained models."""

    is_train = False
    identity_keys = {"test", "val"}
    result_file = "summary.json"

    @property
    def required_options(self) -> dict[str, object]:
        return {"test": self.test, "datasets.test_<set>": self.scored_sets}

    @property
    def model_files(self) -> dict[str, list[Path]]:
        assert self.test
        files = {"test.model": self.test.model, "test.joint": self.test.joint}
        files |= {f"test.others.{name}": paths for name, paths in self.test.others.items()}
        return {option: paths for option, paths in files.items() if paths}


STAGES: dict[str, type[Options]] = {
    "AdanecExpertModel": ExpertStage,
    "AdanecRouterModel": RouterStage,
    "AdanecClassifierModel": ClassifierStage,
    "AdanecTestModel": TestStage,
}


class BasicSRStage(BaseModel):
    """An options file for one of BasicSR's own models, such as `SRModel`. BasicSR interprets it."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    name: Name
    model_type: str
    datasets: dict[str, TypedOptions]
    num_gpu: Literal["auto"] | NonNegativeInt = "auto"
    output_root: UserPath = Path()
    vgg: UserPath | None = None
    priors: dict[str, UserPath] = {}

    @property
    def is_train(self) -> bool:
        return "train" in self.datasets

    @property
    def directory(self) -> Path:
        return self.output_root / ("experiments" if self.is_train else "results") / self.name
