"""Runs a plain BasicSR options file, such as one for `SRModel`, as BasicSR does but on any device."""

import math
import sys
from contextlib import ExitStack
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import yaml
from basicsr.utils.logger import initialized_logger
from torch.nn.parallel import DistributedDataParallel

from ..checkpoints.reading import read_checkpoint
from ..checkpoints.training_states import list_state_paths
from ..config.options import BasicSRStage, get_prior_files
from ..data.registered_dataset import check_io_backend
from ..priors.cache import PriorCache, PriorConsumer
from ..registry import ARCHS, DATASETS, MODELS
from ..runs import processes
from ..runs.run import logger
from ..utils.errors import AdanecError
from ..utils.extensions import get_extension_source
from ..weights.model_file import is_model_file

# BasicSR reads YAML 1.1.
YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


class CpuDistributedMixin:
    """Overrides `BaseModel.model_to_device`, which passes CUDA device IDs to DistributedDataParallel."""

    opt: dict[str, Any]

    def model_to_device(self, net: torch.nn.Module) -> torch.nn.Module:
        return DistributedDataParallel(
            net, find_unused_parameters=self.opt.get("find_unused_parameters", False)
        )


def convert_yaml_booleans(value: Any, key: str = "") -> Any:
    """Converts `YAML_BOOLEANS` in the nested option `value` to bool, unless its `key` is `name`."""
    if isinstance(value, dict):
        return {name: convert_yaml_booleans(item, name) for name, item in value.items()}
    if isinstance(value, str) and key != "name":
        return YAML_BOOLEANS.get(value.lower(), value)
    return value


def validate_options(stage: BasicSRStage, device: torch.device) -> dict[str, Any]:
    """Checks the types and paths in `stage`, and returns its `opt` dict with `num_gpu` set for `device`."""
    opt = convert_yaml_booleans(stage.model_dump(mode="json"))
    MODELS.get(stage.model_type)
    for key, network_opt in opt.items():
        if key.startswith("network_") and isinstance(network_opt, dict):
            ARCHS.validate_arguments(network_opt)
    opt["path"] = opt.get("path") or {}
    for key, path in opt["path"].items():
        if key.startswith("pretrain_") and path and (path == "starter" or is_model_file(Path(str(path)))):
            raise AdanecError(
                f"path.{key} is {path}, but {stage.model_type} can load only BasicSR checkpoints."
            )
    for dataset_opt in stage.datasets.values():
        DATASETS.get(dataset_opt.get("type"))
        check_io_backend(dataset_opt)
    if device.type != "cuda":
        opt["num_gpu"] = 0
    elif isinstance(stage.num_gpu, int):
        opt["num_gpu"] = min(stage.num_gpu, torch.cuda.device_count())
    else:
        opt["num_gpu"] = "auto"
    return opt


def load_resume_state(opt: dict[str, Any]) -> dict[str, Any] | None:
    """Replaces BasicSR's `load_resume_state`, which requires CUDA and searches the working directory."""
    if opt["auto_resume"] and (state_paths := list_state_paths(Path(opt["path"]["training_states"]))):
        opt["path"]["resume_state"] = str(state_paths[-1])
    if not opt["path"].get("resume_state"):
        return None
    state = read_checkpoint(Path(opt["path"]["resume_state"]))
    import_module("basicsr.utils").check_resume(opt, state["iter"])
    return state


def correct_epoch_count(loaders: tuple) -> tuple:
    """Recomputes `total_epochs` in `loaders`, the result of BasicSR's `create_train_val_dataloader`.

    BasicSR counts epochs as if the last incomplete batch were not dropped, so training can end early.
    """
    train_loader, train_sampler, val_loaders, _, total_iters = loaders
    if not len(train_loader):
        raise AdanecError("The training set has fewer images than batch_size_per_gpu.")
    total_epochs = math.ceil(total_iters / len(train_loader))
    return train_loader, train_sampler, val_loaders, total_epochs, total_iters


def select_transmission(_module: torch.nn.Module, _inputs: Any, output: Any) -> Any:
    """Returns a network's first output, the transmission: a forward hook for models that expect one image."""
    return output[0] if isinstance(output, tuple | list) else output


def build_model(opt: dict[str, Any], prior_cache: PriorCache) -> Any:
    """Builds the model as BasicSR does, and assigns its networks their priors from `prior_cache`."""
    model_class = MODELS.get(opt["model_type"])
    is_builtin = not get_extension_source(model_class)
    if opt["dist"] and not opt["num_gpu"]:
        model_class = type(model_class.__name__, (CpuDistributedMixin, model_class), {})
    model = model_class(deepcopy(opt))
    networks = [value for value in vars(model).values() if isinstance(value, torch.nn.Module)]
    for network in networks:
        for module in network.modules():
            if isinstance(module, PriorConsumer):
                prior_cache.assign_priors(module.priors.values())
    if is_builtin:
        for name in ("net_g", "net_g_ema"):
            net_g = getattr(model, name, None)
            if net_g is not None:
                net_g.register_forward_hook(select_transmission)
    return model


def run_basicsr_stage(stage: BasicSRStage, device: torch.device, auto_resume: bool) -> None:
    """Runs BasicSR's training or test pipeline for `stage` on `device`, optionally with `--auto_resume`."""
    stage_opt = validate_options(stage, device)
    phase = "train" if stage.is_train else "test"
    module = import_module(f"basicsr.{phase}")
    replacements: dict[str, Any] = {
        "build_model": lambda opt: build_model(opt, PriorCache(get_prior_files(stage))),
    }
    if stage.is_train:
        create_loaders = module.create_train_val_dataloader
        replacements["create_train_val_dataloader"] = lambda *args: correct_epoch_count(create_loaders(*args))
        replacements["load_resume_state"] = load_resume_state
    flags = []
    if auto_resume:
        flags.append("--auto_resume")
    if processes.get_world_size() > 1:
        flags += ["--launcher", "pytorch"]
    with ExitStack() as stack:
        # BasicSR's parser would execute Python tags, so it reads a copy without any.
        options_path = Path(stack.enter_context(TemporaryDirectory()), "options.yml")
        options_path.write_text(yaml.safe_dump(stage_opt, sort_keys=False))
        stack.enter_context(patch.object(sys, "argv", [phase, "-opt", str(options_path), *flags]))
        stack.enter_context(patch.multiple(module, **replacements))
        # BasicSR opens a log file only for the first run in a process.
        stack.enter_context(patch.dict(initialized_logger, clear=True))
        stack.enter_context(patch.object(logger, "handlers", []))
        # The process group is already initialized, and BasicSR's `init_dist` supports only GPUs.
        stack.enter_context(patch("basicsr.utils.options.init_dist"))
        try:
            getattr(module, f"{phase}_pipeline")(str(stage.output_root.resolve()))
        except KeyError as error:
            raise AdanecError(f"{stage.model_type} requires a missing option: {error}.") from error
