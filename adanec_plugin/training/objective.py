"""A backbone's restoration loss and GAN loss. Experts and routers train against the same objective."""

import copy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..acceleration import accelerate
from ..acceleration.precision import keep_sensitive_in_float32
from ..checkpoints.reading import read_checkpoint
from ..checkpoints.state_dicts import load_weights
from ..checkpoints.training_states import list_state_paths
from ..config.options import Options
from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..losses.base_loss import LossTerms
from ..losses.builder import build_loss
from ..losses.gan_loss import PerSampleGANLoss
from ..priors.cache import PriorCache
from ..registry import ARCHS
from ..runs.run import logger
from ..utils.devices import has_bfloat16
from .network_trainer import NetworkTrainer


def uses_bfloat16(options: Options, device: torch.device) -> bool:
    """Returns whether `train.bf16` requests bfloat16 on `device`, and `device` supports it."""
    bf16 = options.training.bf16
    is_requested = bf16 == "always" or (bf16 and device.type == "cuda")
    return is_requested and has_bfloat16(device)


def build_autocast(options: Options, device: torch.device) -> partial[torch.autocast]:
    """Returns a factory of bfloat16 autocast contexts, enabled according to `uses_bfloat16`."""
    return partial(torch.autocast, device.type, torch.bfloat16, uses_bfloat16(options, device))


def prepare_for_training[Network: nn.Module](
    network: Network, options: Options, device: torch.device
) -> Network:
    """Accelerates `network` on `device`. Under bfloat16, its sensitive layers stay in float32."""
    accelerate(network, device)
    if uses_bfloat16(options, device):
        keep_sensitive_in_float32(network)
    return network


class Objective:
    """Computes the losses of `net_g`, and trains the discriminator `net_d`.

    Args:
        options: `train.loss` configures `cri_restoration`, `train.gan` configures `cri_gan`, and `network_d`
            configures `net_d`.
        prior_cache: The experts' priors. The loss shares those that it also requires.
        device: The training device.
    """

    def __init__(self, options: Options, prior_cache: PriorCache, device: torch.device) -> None:
        train_opt = options.training
        self.cri_restoration = build_loss(train_opt.loss)
        self.autocast = build_autocast(options, device)
        prior_cache.assign_priors(self.cri_restoration.priors.values())
        prior_cache.check_files()
        for taps in self.cri_restoration.priors.values():
            prepare_for_training(taps.prior, options, device)
        accelerate(self.cri_restoration, device)

        self.gan_opt = train_opt.gan
        self.trainer_d: NetworkTrainer | None = None
        if self.gan_opt and self.gan_opt.weight and options.network_d:
            self.net_d = accelerate(ARCHS.build(options.network_d), device)
            self.trainer_d = NetworkTrainer(self.net_d, train_opt.optim_d, train_opt.accumulate)
            self.cri_gan = PerSampleGANLoss(self.gan_opt.type)

    def resume_discriminator(self, model_path: Path | None) -> None:
        """Loads `net_d` and its optimizer from the last training state of the run that wrote `model_path`."""
        if not (model_path and self.trainer_d):
            return
        state_paths = list_state_paths(model_path.parent.parent / "training_states")
        state = read_checkpoint(state_paths[-1])["learners"].get("d") if state_paths else None
        if not state:
            logger.warning(
                f"path.pretrain_network_d: no discriminator was saved with {model_path}, so network_d is "
                "initialized randomly."
            )
            return
        # Loading into a copy reports mismatched keys and shapes as an AdanecError.
        load_weights(copy.deepcopy(self.net_d), state["weights"], state_paths[-1])
        self.trainer_d.load_state(copy.deepcopy(state))

    def run_discriminator(self, images: Tensor, lq: Tensor) -> Tensor:
        """Returns the float32 scores of `net_d` for `images` given `lq`, both of shape (N, 3, H, W)."""
        with self.autocast():
            return self.net_d(images, lq).float()

    def __call__(self, prediction: Prediction, batch: Batch, iteration: int) -> tuple[LossTerms, LossTerms]:
        """Computes the losses of `prediction`. Updates `net_d` first, if that is due at `iteration`.

        Returns:
            The terms to minimize, and the terms that are only logged. Each has shape (N,).
        """
        prediction = prediction.map_layers(Tensor.float)
        with self.autocast():
            loss_dict = self.cri_restoration(prediction, batch)
        if not (self.trainer_d and self.gan_opt and iteration > self.gan_opt.start_iter):
            return loss_dict, {}
        lq, gt = batch.photos, batch.truths
        output = prediction.transmission
        log_dict = {}

        # Optimize net_d.
        if (iteration - self.gan_opt.start_iter - 1) % self.gan_opt.every == 0:
            self.net_d.requires_grad_(True)
            real_d_pred = self.run_discriminator(gt, lq)
            fake_d_pred = self.run_discriminator(output.detach(), lq)
            l_d = self.cri_gan(real_d_pred, fake_d_pred)
            self.trainer_d.accumulate_gradient(l_d.mean())
            log_dict["discriminator"] = l_d.detach()

        # Compute the GAN loss of net_g.
        self.net_d.requires_grad_(False)
        real_g_pred = self.run_discriminator(gt, lq) if self.gan_opt.type == "relativistic" else None
        fake_g_pred = self.run_discriminator(output, lq)
        l_g_gan = self.gan_opt.weight * self.cri_gan.compute_generator_loss(real_g_pred, fake_g_pred)
        return loss_dict | {"adversarial": l_g_gan}, log_dict
