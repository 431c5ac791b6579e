"""The options under `train`, `path` and `logger`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from .base import ModelPath, ModelPaths, Positive, Section, TypedOptions, UserPath, Weight


class OptimizerOptions(Section):
    """`train.optim_g` and `train.optim_d`."""

    model_config = ConfigDict(extra="allow")

    type: str = "Adam"
    """`Adam`, `AdamW`, `SGD`, `Muon` (which uses AdamW for parameters other than weight matrices), or a
    registered optimizer. Keys other than those below are passed to it."""
    lr: Positive = 1e-4
    """The base learning rate."""
    lr_groups: dict[str, Weight] = {}
    """Module name, or a pattern with `*` → the learning rate of its parameters, instead of `lr`. The first
    match applies."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """Adam's decay rates."""
    weight_decay: Weight = 0
    """As in PyTorch."""
    clip_norm: Positive | None = None
    """Clip the gradient norm to this value."""


class GanOptions(Section):
    """`train.gan`: the adversarial loss. It requires `network_d`."""

    type: Literal["relativistic", "least_squares", "plain"]
    """The GAN loss type."""
    weight: Weight = 0.01
    """The loss weight; 0 disables the loss."""
    start_iter: NonNegativeInt = 0
    """The number of iterations before the loss is enabled."""
    every: PositiveInt = 1
    """Iterations between discriminator updates."""


class TrainingOptions(Section):
    """`train`."""

    total_iter: PositiveInt
    """The total number of optimizer steps. Increase it to continue a run without `cosine`."""
    loss: TypedOptions | Annotated[list[TypedOptions], Field(min_length=1)] = {"type": "PixelLoss"}
    """A registered loss against the ground truth: `type` and its arguments. The losses of a list are
    summed, each multiplied by its `weight`."""
    accumulate: Annotated[int, Field(ge=1, le=4096)] = 1
    """Gradient accumulation: batches per optimizer step. They run sequentially, so peak memory is that of one
    batch."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0
    """If above 0, an exponential moving average of the weights with this decay is validated and saved."""
    gan: GanOptions | None = None
    """See `train.gan`."""
    optim_g: OptimizerOptions = OptimizerOptions()
    """The optimizer of the expert or the router."""
    optim_d: OptimizerOptions = OptimizerOptions()
    """The optimizer of the discriminator."""
    lr_steps: list[tuple[PositiveInt, Weight]] = []
    """`[iteration, factor]` pairs: after that iteration, the learning rate is `lr` times the factor."""
    scheduler: TypedOptions | None = None
    """A scheduler of BasicSR or PyTorch: `type` and its arguments. It steps once per iteration, and replaces
    `lr_steps` and `cosine`."""
    warmup_iter: Annotated[int, Field(ge=-1)] = -1
    """Iterations of linear learning rate warmup; -1 disables it."""
    cosine: bool = False
    """Also apply cosine annealing of the learning rate to zero."""
    prior_adapters: bool = False
    """Expert stage: also train the adapters of its `LoRAPrior`s. Their name in `lr_groups` is
    `prior_adapters`."""
    ide_weight: Weight = 0.1
    """Router stage: the weight of the in-domain expert (IDE) loss."""
    restoration: bool = True
    """Router stage: whether to apply the backbone's restoration loss to the fused output."""
    leave_out: bool = True
    """Router stage: whether to exclude a sample's in-domain expert from the fusion."""
    store: UserPath | None = None
    """Router stage: a directory that caches the experts' outputs for later epochs and runs."""
    bf16: bool | Literal["always"] = True
    """Run networks under bfloat16 autocast if the device supports it: `true` on a GPU only, `always` on a CPU
    too."""
    deterministic: bool = False
    """On a GPU, disable TF32 and cuDNN autotuning, so that a resumed run is bit-identical. Training on a CPU
    is always deterministic."""
    compile: Literal["off", "default", "reduce-overhead"] = "off"
    """The `torch.compile` mode for the experts; `reduce-overhead` adds CUDA graphs."""
    bad_steps: PositiveInt = 10
    """Abort after this many consecutive non-finite updates. A non-finite update is always skipped."""


class PathOptions(Section):
    """`path`."""

    pretrain_network_g: ModelPaths | None = None
    """The pretrained network: `starter`, a model file, or checkpoint files."""
    param_key_g: str | None = "auto"
    """The entry of a BasicSR checkpoint to load; `null` is its top level. `auto` is `params_ema`, or else
    `params`."""
    strict_load_g: bool = True
    """If `false`, pretrained tensors that are missing, unexpected or of another shape are logged and
    skipped."""
    pretrain_expert: str | None = None
    """The expert to load if `pretrain_network_g` has several. Defaults to the one named after this run's
    domain."""
    pretrain_network_d: ModelPath | None = None
    """Expert stage: a model file of a run, whose latest state initializes the discriminator."""
    resume_state: UserPath | None = None
    """A training state to resume from, instead of the run's latest."""


class LoggerOptions(Section):
    """`logger`."""

    print_freq: PositiveInt = 100
    """Iterations between log lines."""
    save_checkpoint_freq: PositiveInt = 1000
    """Iterations between checkpoints."""
    keep_checkpoints: PositiveInt = 3
    """The number of recent checkpoints to keep, in addition to the best and the final one."""
    use_tb_logger: bool = True
    """Write TensorBoard events under `tb_logger/` in the run's directory."""
    wandb: dict[Literal["project", "resume_id"], str | None] | None = None
    """The Weights & Biases options, as in BasicSR."""
