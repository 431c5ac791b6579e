"""Optimizers and their parameter groups."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from ..config.training import OptimizerOptions
from ..registry import OPTIMIZERS
from ..utils.errors import AdanecError, suggest_name
from .muon import Muon

# The prefix of the parameters that `train.prior_adapters` adds to an expert's.
PRIOR_ADAPTERS = "prior_adapters"

for optimizer_class in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, Muon):
    OPTIMIZERS.register(optimizer_class)


def view_as_matrix(parameter: Tensor) -> Tensor:
    """Returns a 2D view of the memory of `parameter` and of its gradient, with a row per output channel."""
    assert parameter.grad is not None
    shape = (len(parameter), parameter[0].numel())
    strides = (shape[1], 1)
    matrix = parameter.detach().as_strided(shape, strides)
    matrix.grad = parameter.grad.as_strided(shape, strides)
    return matrix


def resolve_learning_rates(names: list[str], optim_opt: OptimizerOptions) -> dict[str, float]:
    """Maps each parameter name to the rate of its first matching `lr_groups` pattern, or else to `lr`."""
    # Patterns for a plain PyTorch network may omit the prefix that its wrapper adds.
    unprefixed_names = {name: name.removeprefix("network.") for name in names}
    group_lrs: dict[str, float] = {}
    for pattern, lr in optim_opt.lr_groups.items():
        glob = f"{pattern.rstrip('.')}.*"
        matching_names = [
            name
            for name, unprefixed_name in unprefixed_names.items()
            if fnmatchcase(f"{name}.", glob) or fnmatchcase(f"{unprefixed_name}.", glob)
        ]
        if not matching_names:
            module_names = {name.partition(".")[0] for name in unprefixed_names.values()}
            raise AdanecError(
                f"lr_groups: no parameter matches '{pattern}'. {suggest_name(pattern, module_names)}"
            )
        for name in matching_names:
            group_lrs.setdefault(name, lr)
    return {name: group_lrs.get(name, optim_opt.lr) for name in names}


def get_optimizer_arguments(optim_opt: OptimizerOptions) -> dict[str, Any]:
    """Returns the keyword arguments for `optim_opt.type`. An option that its signature lacks is an error."""
    accepted_keys = OPTIMIZERS.get_parameters(optim_opt.type).keys()
    extra_arguments = optim_opt.model_extra or {}
    if unknown_keys := extra_arguments.keys() - accepted_keys:
        key = min(unknown_keys)
        suggestion = suggest_name(key, [*accepted_keys, *OptimizerOptions.model_fields])
        raise AdanecError(f"The optimizer {optim_opt.type} has no option '{key}'. {suggestion}")
    defaults: dict[str, Any] = {
        "lr": optim_opt.lr,
        "betas": optim_opt.betas,
        "weight_decay": optim_opt.weight_decay,
        # PyTorch's fused kernels skip a non-finite update without synchronizing with the host.
        "fused": True,
    }
    return {key: value for key, value in defaults.items() if key in accepted_keys} | extra_arguments


def build_optimizers(parameters: Mapping[str, Tensor], optim_opt: OptimizerOptions) -> list[Any]:
    """Returns the optimizers of the named `parameters`: one, or for Muon an AdamW and a Muon."""
    learning_rates = resolve_learning_rates(list(parameters), optim_opt)

    def build_optimizer(options: OptimizerOptions, tensors: Mapping[str, Tensor]) -> Any:
        param_groups = [
            {"params": [tensor for name, tensor in tensors.items() if learning_rates[name] == lr], "lr": lr}
            for lr in dict.fromkeys([optim_opt.lr, *learning_rates.values()])
        ]
        try:
            return OPTIMIZERS.get(options.type)(param_groups, **get_optimizer_arguments(options))
        except (TypeError, ValueError) as error:
            raise AdanecError(f"The optimizer {options.type} cannot be built: {error}.") from None

    if optim_opt.type != Muon.__name__:
        return [build_optimizer(optim_opt, parameters)]
    # AdamW updates biases, matrices with fewer than 16 rows or columns, and low-rank adapter factors.
    muon_parameters = {
        name: view_as_matrix(parameter)
        for name, parameter in parameters.items()
        if parameter.ndim > 1
        and min(len(parameter), parameter[0].numel()) >= 16
        and not name.startswith(f"{PRIOR_ADAPTERS}.")
    }
    adamw_parameters = {name: tensor for name, tensor in parameters.items() if name not in muon_parameters}
    adamw_opt = OptimizerOptions(
        type="AdamW", lr=optim_opt.lr, betas=optim_opt.betas, weight_decay=optim_opt.weight_decay
    )
    return [build_optimizer(adamw_opt, adamw_parameters), build_optimizer(optim_opt, muon_parameters)]
