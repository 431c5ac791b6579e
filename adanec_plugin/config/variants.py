"""The `--debug` and `--dry-run` variants of stages, which still read each other's results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .options import BasicSRStage, Options, PoolStage
from .reading import Stage
from .yaml_reading import map_strings

DEBUG_PREFIX = "debug_"


def transform_stages(stages: Sequence[Stage], edit: Callable[[Stage, dict[str, Any]], None]) -> list[Stage]:
    """Returns copies of `stages` whose values were modified in place by `edit(stage, values)`.

    If that moves a stage's directory, the paths that later stages have into it are updated.
    """
    new_stages: list[Stage] = []

    def redirect_path(text: str) -> str:
        for old_stage, new_stage in zip(stages, new_stages):
            old_prefix = f"{old_stage.directory}/"
            if text.startswith(old_prefix):
                return f"{new_stage.directory}/{text.removeprefix(old_prefix)}"
        return text

    for stage in stages:
        values = map_strings(stage.model_dump(mode="json"), redirect_path)
        edit(stage, values)
        new_stages.append(type(stage).model_validate(values))
    return new_stages


def build_debug_stages(stages: Sequence[Stage]) -> list[Stage]:
    """Returns `stages` with `DEBUG_PREFIX` prepended to their names."""
    names = {stage.name for stage in stages}

    def add_debug_prefix(stage: Stage, values: dict[str, Any]) -> None:
        values["name"] = DEBUG_PREFIX + stage.name
        if isinstance(stage, PoolStage):
            values["pool"] = [DEBUG_PREFIX + name if name in names else name for name in stage.pool]

    return transform_stages(stages, add_debug_prefix)


def build_dry_run_stages(stages: Sequence[Stage], root: Path) -> list[Stage]:
    """Returns `stages` limited to one iteration and one image per set, with `root` as `output_root`."""

    def shorten_stage(stage: Stage, values: dict[str, Any]) -> None:
        values["output_root"] = root
        if isinstance(stage, Options):
            values["path"]["resume_state"] = None
            values["logger"]["wandb"] = None
            values["logger"]["print_freq"] = 1
            for key, scoring in values["datasets"].items():
                if scoring and key != "train":
                    scoring["limit"] = 1
            if training := values["train"]:
                training.update(total_iter=1, store=None)
                if training["gan"]:
                    training["gan"]["start_iter"] = 0
        elif isinstance(stage, BasicSRStage) and stage.is_train:
            values["train"] = (values.get("train") or {}) | {"total_iter": 1}
            values["path"] = (values.get("path") or {}) | {"resume_state": None}

    return transform_stages(stages, shorten_stage)
