"""Runs BasicSR's `train_pipeline` and `test_pipeline` for AdaNEC's models, with some functions patched."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any
from unittest.mock import patch

from ..data.builder import list_dataset_options
from ..data.mixture_dataset import build_mixture_options
from ..registry import DATASETS
from ..runs import processes
from ..runs.run import Run
from .data_loader import open_batch_stream
from .logger import log_to_file

Replacements = dict[str, Callable[..., Any]]


def build_basicsr_options(run: Run) -> dict[str, Any]:
    """Returns the `opt` dict that BasicSR's pipelines and models expect for `run`."""
    options = run.options
    run_directory = str(run.directory.path)
    opt = {
        # BasicSR turns TensorBoard off for any name with "debug" in it.
        "name": options.name.replace("debug", "Debug"),
        "model_type": options.model_type,
        "run": run,
        "is_train": options.is_train,
        "manual_seed": options.manual_seed,
        "num_gpu": int(run.device.type == "cuda"),
        "dist": processes.get_world_size() > 1,
        "rank": processes.get_rank(),
        "world_size": processes.get_world_size(),
        "path": {"experiments_root": run_directory, "results_root": run_directory, "log": run_directory},
        "logger": options.logger.model_dump(),
        "val": options.val.model_dump() if options.scored_sets else None,
    }
    if options.is_train:
        datasets = {"train": build_mixture_options(options, processes.get_world_size())}
        return opt | {"train": options.training.model_dump(mode="json"), "datasets": datasets}
    datasets = {
        f"test_{index:04}": dataset_opt for index, dataset_opt in enumerate(list_dataset_options(options))
    }
    return opt | {"datasets": datasets}


def build_shared_replacements(run: Run) -> Replacements:
    """Returns the functions to patch, by name, in both `basicsr.train` and `basicsr.test`."""
    return {
        # BasicSR's executes Python tags and `eval`, parses 1e-4 as a string, and initializes NCCL.
        "parse_options": lambda *_, **__: (build_basicsr_options(run), Namespace(opt=None)),
    }


def build_training_replacements(run: Run, stack: ExitStack) -> Replacements:
    """Returns the functions to patch in `basicsr.train`. `stack` closes the resources that they open."""
    state = run.directory.read_state()
    iterations = range(state["iter"] if state else 0, run.options.training.total_iter)
    original_init_tb_loggers = import_module("basicsr.train").init_tb_loggers

    def create_train_val_dataloader(opt: dict[str, Any], _logger: object) -> tuple:
        dataset_opt = opt["datasets"]["train"]
        mixture = DATASETS.get(dataset_opt["type"])(dataset_opt, run.training_sets)
        stream = stack.enter_context(open_batch_stream(mixture, iterations, run.device))
        # train_loader, train_sampler, val_loaders, total_epochs, total_iters
        return stream, stream, [run.scored_sets], 0, iterations.stop

    def init_tb_loggers(opt: dict[str, Any]) -> Any:
        run.tb_logger = original_init_tb_loggers(opt)
        if run.tb_logger:
            stack.callback(run.tb_logger.close)
        return run.tb_logger

    return build_shared_replacements(run) | {
        # BasicSR's requires CUDA, searches the working directory, and overwrites each pretrained path.
        # An empty state is not resumed, but keeps BasicSR from renaming the run's directory.
        "load_resume_state": lambda _: state or {},
        # BasicSR's can end early, repeats its random numbers each epoch, and resumes at an epoch's start.
        "create_train_val_dataloader": create_train_val_dataloader,
        # BasicSR's does not pass the writer to the model, and leaves it open after an error.
        "init_tb_loggers": init_tb_loggers,
        # BasicSR's copies one file without its `_base_` files; options.yml has the resolved options.
        "copy_opt_file": lambda *_: None,
    }


def run_basicsr(run: Run) -> None:
    """Runs BasicSR's training or test pipeline for `run`."""
    phase = "train" if run.options.is_train else "test"
    module = import_module(f"basicsr.{phase}")
    with ExitStack() as stack:
        stack.enter_context(log_to_file(run.directory.path / f"{phase}.log"))
        if run.options.is_train:
            stack.enter_context(run.defer_signals())
            replacements = build_training_replacements(run, stack)
        else:
            # BasicSR's renames the results directory, which this run has already prepared and locked.
            replacements = build_shared_replacements(run) | {"make_exp_dirs": lambda _: None}
        stack.enter_context(patch.multiple(module, **replacements))  # type: ignore[call-overload]
        getattr(module, f"{phase}_pipeline")(str(run.directory.path))
