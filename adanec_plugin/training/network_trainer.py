"""The updates of one network: averaged over ranks, and skipped without a GPU sync if not finite."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..config.training import OptimizerOptions
from ..runs import processes
from .gradient_reducer import GradientReducer
from .muon import Muon
from .optimizers import build_optimizers


class NetworkTrainer:
    """Holds the gradient, the optimizers and the EMA weights of one network.

    It replaces DistributedDataParallel, whose hooks expect one backward pass per forward pass of one module.
    Here the ensemble calls `predict`, prior adapters run outside `net_g`, and `net_d` runs up to four times.

    Args:
        network: `net_g` or `net_d`. Its parameters with `requires_grad` are trained.
        optim_opt: `train.optim_g` or `train.optim_d`.
        accumulation_steps: The number of micro-batches per update.
        ema_decay: The decay of the exponential moving average (EMA) of the weights; 0 disables it.
    """

    def __init__(
        self,
        network: nn.Module,
        optim_opt: OptimizerOptions,
        accumulation_steps: int = 1,
        ema_decay: float = 0,
    ) -> None:
        self.network = network
        self.optim_opt = optim_opt
        self.accumulation_steps = accumulation_steps
        self.ema_decay = ema_decay
        named_parameters = {
            name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad
        }
        self.parameters = list(named_parameters.values())
        # A network may initialize itself from a generator that `manual_seed` does not seed.
        processes.broadcast_tensors([*network.parameters(), *network.buffers()])

        # All gradients are views of one tensor. Its extra last element is NaN if a loss was not finite.
        element_count = sum(parameter.numel() for parameter in self.parameters)
        self.flat_gradient = self.parameters[0].new_zeros(element_count + 1)
        offset = 0
        for parameter in self.parameters:
            parameter.grad = self.flat_gradient.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()

        self.reducer = None
        if processes.get_world_size() > 1:
            self.reducer = GradientReducer(self.parameters, self.flat_gradient)
        self.optimizers = build_optimizers(named_parameters, optim_opt)
        self.ema_parameters = self.clone_parameters() if ema_decay else []
        self.accumulated_count = 0
        state_keys = network.state_dict().keys()
        self.state_buffer_names = [name for name, _ in network.named_buffers() if name in state_keys]
        self.back_up_buffers()

    def list_state_buffers(self) -> list[Tensor]:
        """Returns the persistent buffers, such as running statistics. The others are constants."""
        return [self.network.get_buffer(name) for name in self.state_buffer_names]

    def back_up_buffers(self) -> None:
        """Copies the persistent buffers, which a skipped update restores."""
        self.buffer_backups = [buffer.clone() for buffer in self.list_state_buffers()]

    def accumulate_gradient(self, loss: Tensor) -> Tensor | None:
        """Backpropagates the scalar `loss`, and applies the update after the last micro-batch.

        Returns:
            The result of `apply_update`, or None before the last micro-batch.
        """
        if self.accumulated_count == 0:
            self.flat_gradient.zero_()
        self.flat_gradient[-1] += loss.detach() * 0
        self.accumulated_count = (self.accumulated_count + 1) % self.accumulation_steps
        is_last = self.accumulated_count == 0
        with self.reducer.reduce_gradient() if self.reducer and is_last else nullcontext():
            (loss / (processes.get_world_size() * self.accumulation_steps)).backward(inputs=self.parameters)
        return self.apply_update() if is_last else None

    @torch.no_grad()
    def apply_update(self) -> Tensor:
        """Steps the optimizers. Returns a scalar tensor, True on all ranks if the update was skipped."""
        gradient_norm = self.flat_gradient.dot(self.flat_gradient).sqrt()
        if self.optim_opt.clip_norm:
            self.flat_gradient *= (self.optim_opt.clip_norm / gradient_norm).clamp(max=1)
        is_skipped = ~gradient_norm.isfinite()
        for optimizer in self.optimizers:
            optimizer.found_inf = is_skipped.float()
            # These optimizers read `found_inf` on the device; for the others, `is_skipped` synchronizes.
            reads_found_inf = optimizer.defaults.get("fused") or isinstance(optimizer, Muon)
            if reads_found_inf or not is_skipped:
                optimizer.step()
        if self.ema_parameters:
            torch._foreach_lerp_(self.ema_parameters, self.parameters, 1 - self.ema_decay)  # type: ignore[arg-type]
        buffers = self.list_state_buffers()
        processes.broadcast_tensors(buffers)
        for buffer, backup in zip(buffers, self.buffer_backups):
            buffer.copy_(torch.where(is_skipped, backup, buffer))
            backup.copy_(buffer)
        return is_skipped

    @contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Loads the EMA weights into the network within the context, if EMA is enabled."""
        training_parameters = self.clone_parameters() if self.ema_parameters else []
        self.assign_parameters(self.ema_parameters)
        try:
            yield
        finally:
            self.assign_parameters(training_parameters)

    def clone_parameters(self) -> list[Tensor]:
        """Returns detached copies of the trained parameters."""
        return [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def assign_parameters(self, values: list[Tensor]) -> None:
        """Copies `values` into the trained parameters. An empty list changes nothing."""
        for parameter, value in zip(self.parameters, values):
            parameter.copy_(value)

    def get_state(self) -> dict[str, Any]:
        """Returns the weights, the optimizer states and the EMA weights, for the training state."""
        state: dict[str, Any] = {
            "weights": self.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }
        if self.ema_parameters:
            state["average"] = self.ema_parameters
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        """Restores a `state` that `get_state` returned."""
        self.network.load_state_dict(state["weights"])
        for index, ema_parameter in enumerate(self.ema_parameters):
            ema_parameter.copy_(state["average"][index])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"]):
            optimizer.load_state_dict(optimizer_state)
            # Fused optimizers assume that the moments have the same strides as their parameter.
            for parameter, moments in optimizer.state.items():
                for key in moments.keys() - {"step"}:
                    moments[key] = torch.empty_like(parameter).copy_(moments[key])
        self.back_up_buffers()
