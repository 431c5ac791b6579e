"""The commands that run stages."""

import json
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..config.options import ClassifierStage, PoolStage
from ..config.reading import Stage, read_stages
from ..config.variants import build_debug_stages
from ..utils.errors import AdanecError

DEBUG_OVERRIDES = ["val:val_freq=8", "logger:print_freq=1", "logger:save_checkpoint_freq=8"]


def launch_stages(stages: list[Stage], args: Namespace) -> None:
    """Runs `stages` with the flags in `args`."""
    # Imported here, so that option errors are reported before PyTorch and BasicSR load.
    from .pipeline import run_stages

    run_stages(stages, args.launcher, args.redo, args.dry_run, args.auto_resume)


def read_requested_stages(args: Namespace) -> list[Stage]:
    """Returns the stages of `args.opt`, with `--force_yml` and `--debug` applied."""
    if args.debug:
        return build_debug_stages(read_stages(args.opt, [*DEBUG_OVERRIDES, *args.force_yml]))
    return read_stages(args.opt, args.force_yml)


def run_single_stage(args: Namespace, is_accepted: Callable[[Any], bool]) -> None:
    """Runs `args.opt`, which must describe one stage for which `is_accepted` is true."""
    stage, *other_stages = read_requested_stages(args)
    if other_stages or isinstance(stage, PoolStage):
        raise AdanecError(f"{args.opt} is a pipeline; run it with `adanec pipeline`.")
    if not is_accepted(stage):
        command = "train" if stage.is_train else "test"
        raise AdanecError(f"{args.opt} is for {stage.model_type}; run it with `adanec {command}`.")
    launch_stages([stage], args)


def run_train(args: Namespace) -> None:
    """Runs `adanec train`: one training stage."""
    run_single_stage(args, lambda stage: stage.is_train)


def run_test(args: Namespace) -> None:
    """Runs `adanec test`: one test stage."""
    run_single_stage(args, lambda stage: not stage.is_train)


def run_domain_gap(args: Namespace) -> None:
    """Runs `adanec domain-gap`: one stage that trains a domain classifier."""
    run_single_stage(args, lambda stage: isinstance(stage, ClassifierStage))


def run_pipeline(args: Namespace) -> None:
    """Runs `adanec pipeline`: every unfinished stage, in order."""
    launch_stages(read_requested_stages(args), args)


def run_demo(args: Namespace) -> None:
    """Writes the demo's photos, runs options/demo.yml, and copies the results to `args.out`."""
    from .demo import collect_results, reject_foreign_files, write_photos

    roots = {"output_root": args.out, "data_root": args.out / "photos"}
    args.opt = "$options/demo.yml"
    args.force_yml = [
        *(f"{key}={json.dumps(str(root), ensure_ascii=False)}" for key, root in roots.items()),
        *args.force_yml,
    ]
    stages = read_requested_stages(args)
    reject_foreign_files(stages[-1], args.out)
    write_photos(roots["data_root"])
    launch_stages(stages, args)
    if not args.dry_run:
        collect_results(stages[-1], args.out)
