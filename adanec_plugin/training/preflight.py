"""Validates the options and inputs of all stages before the first starts, and reports all errors at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.state_dicts import build_uninitialized
from ..config.options import ClassifierStage, ExpertStage, Options, RouterStage, TestStage, get_prior_files
from ..config.testing import normalize_metric_entries
from ..data.base_dataset import ReflectionDataset
from ..data.builder import list_dataset_options, try_build_dataset
from ..ensemble.ensemble import INPUT_CHOICE
from ..ensemble.expert import build_expert
from ..ensemble.router import Router, build_router
from ..losses.builder import build_loss
from ..metrics.builder import build_metrics
from ..registry import ARCHS, BATCHED_SYNTHESES
from ..utils.errors import AdanecError, format_names, raise_if_any
from ..weights.published import find_download
from .optimizers import get_optimizer_arguments
from .schedulers import check_scheduler

MISSING_MODEL_HINT = (
    "Train it first (`adanec pipeline` runs every stage), or name a model file or a published checkpoint."
)


def find_missing_files(options: Options, pending_directories: Sequence[Path]) -> Iterator[str]:
    """Yields an error per missing input file. Earlier stages will write models in `pending_directories`."""
    for option, paths in options.model_files.items():
        for path in paths:
            if path.exists() or find_download(path):
                continue
            if not any(path.resolve().is_relative_to(root.resolve()) for root in pending_directories):
                yield f"`{option}` is missing: no file at {path}. {MISSING_MODEL_HINT}"
    for option, path in options.prior_options.items():
        if not path.is_file():
            yield f"`{option}` is missing: no file at {path}."
    state_path = options.path.resume_state
    if options.is_train and state_path and not state_path.is_file():
        yield f"`path.resume_state` is missing: no file at {state_path}."


def find_domain_errors(options: Options, expert_names: Sequence[str], router: Router) -> Iterator[str]:
    """Yields an error if `router` has under two choices, or `expert_names` are not the training domains."""
    training_domains = set(options.domains)
    choice_count = len(expert_names)
    if router.keeps_input:
        training_domains.discard(INPUT_CHOICE)
        choice_count += 1
    expected_domains = set(expert_names[-1:] if router.learns_last_only else expert_names)
    uses_domain_labels = options.training.leave_out or options.training.ide_weight
    if choice_count < 2:
        yield "A router needs at least two experts to choose from, but `experts` has one."
    elif uses_domain_labels and training_domains != expected_domains:
        yield (
            f"The experts are for {format_names(expert_names)}, but `datasets.train` samples from "
            f"{format_names(options.domains)}. For experts that belong to no domain, set train.leave_out to "
            "false and train.ide_weight to 0."
        )


class StageChecker:
    """Builds the components that a stage's `options` describe, without weights, and collects the errors.

    Attributes:
        errors: The error messages.
        download_hints: Offline instructions for each prior that may have to be downloaded.
    """

    def __init__(self, options: Options, datasets: Sequence[ReflectionDataset]) -> None:
        self.options = options
        self.training_sets = [dataset for dataset in datasets if dataset.opt["phase"] == "train"]
        self.errors: list[str] = []
        self.download_hints: list[str] = []

    def try_build(self, builder: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `builder(*arguments)` with uninitialized weights, or records its error and returns None."""
        try:
            component = build_uninitialized(partial(builder, *arguments))
        except AdanecError as error:
            self.errors.append(str(error))
            return None
        for taps in getattr(component, "priors", {}).values():
            prior_path = get_prior_files(self.options).get(taps.name)
            if not prior_path or not prior_path.is_file():
                hint = f"If you are offline, {taps.name} is needed too. {taps.offline_help}"
                self.download_hints.append(hint)
        return component

    def check_training(self) -> None:
        """Checks the loss, metric, optimizers, discriminator and training sets of any training stage."""
        options = self.options
        batch_size = options.training_data.batch_size_per_gpu
        loss = self.try_build(build_loss, options.training.loss) if options.uses_restoration_loss else None
        self.try_build(build_metrics, normalize_metric_entries(options.val.metric))
        self.try_build(check_scheduler, options.training)
        for optim_opt in (options.training.optim_g, options.training.optim_d):
            self.try_build(get_optimizer_arguments, optim_opt)
        if options.network_d:
            self.try_build(ARCHS.build, options.network_d)
        for dataset in self.training_sets:
            if len(dataset) < batch_size:
                self.errors.append(
                    f"Set '{dataset.name}' has {len(dataset)} images, fewer than the batch of {batch_size} "
                    "(datasets.train.batch_size_per_gpu)."
                )
            if options.training_data.on_device and not dataset.supports_device_sampling:
                self.errors.append(
                    f"Set '{dataset.name}' cannot be used with datasets.train.on_device, which needs image "
                    "files with no synthesis or with a batched one: "
                    f"{format_names(BATCHED_SYNTHESES.entries)}."
                )
            if loss and not dataset.settings.aligned and not loss.takes_unaligned:
                loss_name = getattr(loss, "name", type(loss).__name__)
                self.errors.append(
                    f"Set '{dataset.name}' is unaligned, which {loss_name} can't learn from; "
                    "set train.loss.type to ERRNetLoss."
                )

    def check_expert(self) -> None:
        """Checks an `AdanecExpertModel` stage."""
        self.check_training()
        if self.options.network_g:
            self.try_build(build_expert, self.options.network_g)

    def check_router(self) -> None:
        """Checks an `AdanecRouterModel` stage."""
        self.check_training()
        experts = self.options.experts
        if not isinstance(experts, dict):
            # An ensemble's file may not exist yet, so the number of experts is unknown.
            self.try_build(ARCHS.get, self.options.router.get("type"))
            return
        if router := self.try_build(build_router, self.options.router, len(experts)):
            self.errors += find_domain_errors(self.options, list(experts), router)

    def check_classifier(self) -> None:
        """Checks an `AdanecClassifierModel` stage."""
        self.check_training()
        self.try_build(build_router, self.options.router, len(self.options.domains))
        if len(self.options.domains) < 2:
            self.errors.append("The domain classifier needs at least two domains in `datasets.train.mix`.")

    def check_test(self) -> None:
        """Checks an `AdanecTestModel` stage."""
        assert self.options.test
        self.try_build(build_metrics, self.options.test.metrics)


STAGE_CHECKS: dict[type[Options], Callable[[StageChecker], None]] = {
    ExpertStage: StageChecker.check_expert,
    RouterStage: StageChecker.check_router,
    ClassifierStage: StageChecker.check_classifier,
    TestStage: StageChecker.check_test,
}


def check_stages(stages: Sequence[Options]) -> list[list[ReflectionDataset]]:
    """Returns the datasets of each of `stages`, or raises one error that lists the errors of all stages.

    Files that earlier stages will write count as present.
    """
    errors: list[str] = []
    download_hints: list[str] = []
    dataset_cache: dict[str, ReflectionDataset | AdanecError] = {}
    datasets_by_stage = []
    for index, options in enumerate(stages):
        datasets = []
        for dataset_opt in list_dataset_options(options):
            key = repr(dataset_opt)
            if key not in dataset_cache:
                dataset_cache[key] = try_build_dataset(dataset_opt)
            result = dataset_cache[key]
            if isinstance(result, AdanecError):
                errors.append(str(result))
            else:
                datasets.append(result)
        datasets_by_stage.append(datasets)
        errors += find_missing_files(options, [stage.directory for stage in stages[:index]])
        checker = StageChecker(options, datasets)
        STAGE_CHECKS[type(options)](checker)
        errors += checker.errors
        download_hints += checker.download_hints
    if len(set(errors)) > 1:
        errors += download_hints
    raise_if_any(errors, "No stage was started. Fix these errors first (sets are read from `data_root`):")
    return datasets_by_stage
