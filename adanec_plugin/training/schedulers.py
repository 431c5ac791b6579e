"""Learning rate schedules. They depend only on the iteration, so the training state stores none."""

import math
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from ..config.training import TrainingOptions
from ..utils.errors import AdanecError, suggest_name

# These need a validation score, a function or other schedulers, which an options file cannot provide.
UNSUPPORTED_SCHEDULERS = (
    "ReduceLROnPlateau",
    "LambdaLR",
    "MultiplicativeLR",
    "SequentialLR",
    "ChainedScheduler",
)


def list_schedulers() -> dict[str, Any]:
    """Returns the scheduler classes by name."""
    # Importing BasicSR imports the plugin's models, and through them this module.
    basicsr_schedulers = import_module("basicsr.models.lr_scheduler")
    return {
        **{name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"},
        # BasicSR reads `MultiStepLR` as its own subclass too.
        "MultiStepLR": basicsr_schedulers.MultiStepRestartLR,
        "MultiStepRestartLR": basicsr_schedulers.MultiStepRestartLR,
        "CosineAnnealingRestartLR": basicsr_schedulers.CosineAnnealingRestartLR,
    }


def compute_lr_factor(train_opt: TrainingOptions, iteration: int) -> float:
    """Returns the multiplier that `lr_steps`, `warmup_iter` and `cosine` give at `iteration`."""
    factor = 1.0
    for milestone, milestone_factor in sorted(train_opt.lr_steps):
        if iteration > milestone:
            factor = milestone_factor
    if iteration < train_opt.warmup_iter:
        factor *= iteration / train_opt.warmup_iter
    if train_opt.cosine:
        factor *= (1 + math.cos(math.pi * (iteration - 1) / train_opt.total_iter)) / 2
    return factor


def build_scheduler(scheduler_opt: dict[str, Any], optimizer: Optimizer) -> lr_scheduler.LRScheduler:
    """Builds `train.scheduler` for `optimizer`."""
    arguments = dict(scheduler_opt)
    name = str(arguments.pop("type", None))
    if name in UNSUPPORTED_SCHEDULERS:
        raise AdanecError(
            f"train.scheduler.type={name} is not supported, as its rate does not follow from the options and "
            "the iteration; use MultiStepLR or train.lr_steps."
        )
    schedulers = list_schedulers()
    if name not in schedulers:
        raise AdanecError(f"train.scheduler.type={name} is unknown. {suggest_name(name, schedulers)}")
    return schedulers[name](optimizer, **arguments)


class LearningRateSchedule:
    """Sets the learning rates of `optimizers`, whose current rates are the base rates."""

    def __init__(self, optimizers: Sequence[Optimizer], train_opt: TrainingOptions) -> None:
        self.optimizers = optimizers
        self.train_opt = train_opt
        self.base_lrs = [group["lr"] for group in self.param_groups]
        self.schedulers: list[lr_scheduler.LRScheduler] = []
        # The schedulers' rates, which most compute from the previous ones. Warmup must not affect them.
        self.scheduled_lrs = self.base_lrs

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def assign_rates(self, learning_rates: Sequence[float]) -> None:
        for group, lr in zip(self.param_groups, learning_rates):
            group["lr"] = lr

    def advance_schedulers(self, scheduler_opt: dict[str, Any], iteration: int) -> None:
        """Steps the schedulers up to `iteration`, as BasicSR does. After a resume, it replays every step."""
        self.assign_rates(self.scheduled_lrs)
        if not self.schedulers:
            self.schedulers = [build_scheduler(scheduler_opt, optimizer) for optimizer in self.optimizers]
        # PyTorch warns about scheduler steps that precede the optimizer's first.
        with warnings.catch_warnings(action="ignore"):
            for scheduler in self.schedulers:
                for _ in range(scheduler.last_epoch, iteration - 1):
                    scheduler.step()
        self.scheduled_lrs = [group["lr"] for group in self.param_groups]

    def update_rates(self, iteration: int) -> None:
        """Sets the learning rates for `iteration`, which counts from 1."""
        if scheduler_opt := self.train_opt.scheduler:
            self.advance_schedulers(scheduler_opt, iteration)
        if not scheduler_opt or iteration < self.train_opt.warmup_iter:
            factor = compute_lr_factor(self.train_opt, iteration)
            self.assign_rates([factor * lr for lr in self.base_lrs])


def check_scheduler(train_opt: TrainingOptions) -> None:
    """Raises AdanecError unless `train.scheduler` can be built and stepped to `train.total_iter`."""
    if not train_opt.scheduler:
        return
    optimizer = torch.optim.SGD([torch.zeros(1)], train_opt.optim_g.lr, momentum=0.9)
    try:
        LearningRateSchedule([optimizer], train_opt).update_rates(train_opt.total_iter)
    except (TypeError, ValueError, AssertionError, ArithmeticError, LookupError) as error:
        raise AdanecError(
            f"train.scheduler={train_opt.scheduler} has invalid arguments, or ends before "
            f"total_iter={train_opt.total_iter}: {error}."
        ) from None
