"""Muon (Jordan et al., 2024) with a selectable precision, and without host synchronization."""

import math
from typing import Any

import torch
from torch import Tensor

from ..utils.devices import has_bfloat16


def orthogonalize(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Orthogonalizes the 2D `matrix` by the Newton-Schulz iteration that the parameter `group` configures.

    It runs in bfloat16 if the device supports it, and in float32 otherwise.
    """
    linear, cubic, quintic = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.to(torch.bfloat16 if has_bfloat16(matrix.device) else torch.float32, copy=True)
    if is_tall:
        x = x.T
    x.div_(x.norm().clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x


class Muon(torch.optim.Muon):
    """PyTorch's Muon with `adjust_lr_fn="match_rms_adamw"`, and with the same state.

    PyTorch's step always iterates in bfloat16, which is very slow where it is emulated, and it
    cannot skip an update without reading `found_inf` on the host.

    Args:
        params: The 2D parameters, or parameter groups.
        lr: The learning rate, on the scale of AdamW's.
        weight_decay: The decoupled weight decay.
        momentum: The coefficient of Nesterov momentum.
    """

    # 1 if the update must be skipped, as for PyTorch's fused optimizers.
    found_inf: Tensor | None = None

    def __init__(self, params: Any, lr: float, weight_decay: float = 0, momentum: float = 0.95) -> None:
        super().__init__(params, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        is_skipped = None if self.found_inf is None else self.found_inf.bool()
        # On a CPU, reading the flag needs no synchronization.
        if is_skipped is not None and is_skipped.is_cpu:
            if is_skipped:
                return
            is_skipped = None
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                momentum = state["momentum_buffer"].lerp(parameter.grad, 1 - group["momentum"])
                update = orthogonalize(parameter.grad.lerp(momentum, group["momentum"]), group)
                step_size = group["lr"] * (0.2 * math.sqrt(max(parameter.shape)))
                new_parameter = parameter * (1 - group["lr"] * group["weight_decay"])
                new_parameter.add_(update, alpha=-step_size)
                if is_skipped is not None:
                    momentum = torch.where(is_skipped, state["momentum_buffer"], momentum)
                    new_parameter = torch.where(is_skipped, parameter, new_parameter)
                state["momentum_buffer"] = momentum
                parameter.copy_(new_parameter)
