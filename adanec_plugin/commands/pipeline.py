"""Running stages in order: check them all, skip those that are finished, resume the one that isn't."""

import gc
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..basicsr_compat.builtin_models import run_basicsr_stage
from ..basicsr_compat.data_loader import fork_workers
from ..basicsr_compat.pipelines import run_basicsr
from ..config.options import BasicSRStage, Options, PoolStage
from ..config.reading import Stage
from ..config.variants import build_dry_run_stages
from ..data.base_dataset import ReflectionDataset
from ..evaluation.results import pool_results, print_results
from ..runs import processes
from ..runs.directory import RunDirectory
from ..runs.identity import compute_identity
from ..runs.run import Run
from ..training.preflight import check_stages
from ..utils.errors import RunInterrupted


def print_status(text: str) -> None:
    """Prints `text` to stderr on rank 0."""
    if processes.get_rank() == 0:
        print(text, file=sys.stderr, flush=True)


def run_stage(
    options: Options, datasets: Sequence[ReflectionDataset], device: torch.device, redo: bool
) -> None:
    """Runs one stage under the lock of its directory, unless it has finished with the same identity."""
    directory = RunDirectory(
        options,
        processes.run_on_rank_zero(lambda: compute_identity(options, datasets, processes.get_world_size())),
    )
    with ExitStack() as stack:
        processes.run_on_rank_zero(lambda: stack.enter_context(directory.acquire_lock()))
        if (options.is_train or not redo) and processes.run_on_rank_zero(directory.is_finished):
            print_status(f"Already finished, with these options and inputs: {directory.path}")
            if not options.is_train:
                processes.run_on_rank_zero(lambda: print_results(directory.path))
            return
        if notice := processes.run_on_rank_zero(lambda: directory.prepare_directory(redo)):
            print_status(notice)
        training_sets = [dataset for dataset in datasets if dataset.opt["phase"] == "train"]
        scored_sets = [dataset for dataset in datasets if dataset.opt["phase"] != "train"]
        run = Run(options, directory, device, training_sets, scored_sets)
        run_basicsr(run)
        processes.run_on_rank_zero(lambda: directory.write_record(finished=directory.total_iter))
    if processes.is_true_on_any_rank(bool(run.stop_signal)):
        raise RunInterrupted(f"Stopped after finishing {options.name}.", run.stop_signal)
    # A model's optimizers and hooks form reference cycles, and the next stage needs the memory.
    gc.collect()


@processes.skip_shutdown_on_failure()
@fork_workers()
def run_stages(
    stages: Sequence[Stage],
    launcher: str = "none",
    redo: bool = False,
    dry_run: bool = False,
    auto_resume: bool = False,
) -> None:
    """Validates all stages, then runs them in order. Finished ones are skipped and interrupted ones resumed.

    Args:
        stages: The result of `read_stages`.
        launcher: "none", "pytorch" or "slurm". torchrun is detected from the environment.
        redo: Repeat tests, and archive runs whose options or inputs have changed.
        dry_run: Run one iteration of each stage in a temporary directory.
        auto_resume: BasicSR's flag, for its own models.
    """
    plugin_stages = [stage for stage in stages if isinstance(stage, Options)]
    gpu_counts = {options.num_gpu for options in plugin_stages}
    # BasicSR's options files usually say `num_gpu: 1`, so there it does not require a GPU.
    gpu_counts |= {"auto" for stage in stages if isinstance(stage, BasicSRStage) and stage.num_gpu}
    device = processes.initialize_processes(bool(gpu_counts - {0}), 1 in gpu_counts, launcher)
    stage_datasets = iter(check_stages(plugin_stages))
    if dry_run:
        with TemporaryDirectory() as temporary_directory:
            run_stages(
                build_dry_run_stages(stages, Path(processes.gather_objects(temporary_directory)[0])), launcher
            )
        print_status("The dry run found nothing wrong, and kept nothing.")
        return
    for number, stage in enumerate(stages, 1):
        print_status(f"[{number}/{len(stages)}] {stage.name}")
        if isinstance(stage, PoolStage):
            processes.run_on_rank_zero(partial(pool_results, stage))
            continue
        stage_device = torch.device("cpu") if stage.num_gpu == 0 else device
        if isinstance(stage, BasicSRStage):
            run_basicsr_stage(stage, stage_device, auto_resume)
        else:
            run_stage(stage, next(stage_datasets), stage_device, redo)
