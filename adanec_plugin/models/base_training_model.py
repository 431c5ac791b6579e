"""The base class of all training models: BasicSR's hooks for optimizing, logging, saving and resuming."""

from typing import Any, NoReturn

import torch
from basicsr.models.base_model import BaseModel

from ..config.options import get_prior_files
from ..data.base_dataset import ReflectionDataset
from ..data.samples import Batch
from ..losses.base_loss import LossTerms
from ..losses.loss_util import sum_terms
from ..priors.cache import PriorCache
from ..runs import processes
from ..runs.run import Run, logger
from ..training.monitors import RunningMeans, SkippedStepMonitor
from ..training.network_trainer import NetworkTrainer
from ..training.objective import build_autocast
from ..training.schedulers import LearningRateSchedule
from ..utils.devices import configure_kernels, has_bfloat16, seed_device, use_exact_kernels
from ..utils.errors import AdanecError, CorruptDataError, RunInterrupted
from ..utils.random_streams import create_rng


class TrainingModel(BaseModel):
    """Trains `net_g`. Subclasses implement `build_networks`, `compute_losses` and `validate_datasets`.

    Args:
        opt: BasicSR's options dict. `opt["run"]` is the `Run`, which holds the validated options.

    Attributes:
        net_g: The trained network: an expert, a router or a domain classifier.
        net_d: The discriminator, or None without a GAN loss.
        trainers: The `NetworkTrainer` of `net_g` under "g", and that of `net_d` under "d".
        train_opt: The `train` section of the options.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.run = Run.from_basicsr_options(opt)
        self.options = self.run.options
        self.train_opt = self.options.training
        self.device = self.run.device
        self.autocast = build_autocast(self.options, self.device)
        if self.train_opt.bf16 == "always" and not has_bfloat16(self.device):
            logger.info("This device has no bfloat16 arithmetic, so training is in float32.")

        self.loss_means = RunningMeans()
        self.skip_monitor = SkippedStepMonitor(min(self.train_opt.bad_steps, self.train_opt.total_iter))
        self.iteration = 0
        self.last_saved_iteration = 0
        self.last_validated_iteration = 0

        configure_kernels(self.device, self.train_opt.deterministic)
        torch.manual_seed(self.options.manual_seed)
        self.prior_cache = PriorCache(get_prior_files(self.options))
        self.trainers = self.build_networks()
        self.net_g = self.trainers["g"].network
        self.net_d = self.trainers["d"].network if "d" in self.trainers else None
        self.optimizers = [trainer.optimizers[0] for trainer in self.trainers.values()]
        all_optimizers = [optimizer for trainer in self.trainers.values() for optimizer in trainer.optimizers]
        self.lr_schedule = LearningRateSchedule(all_optimizers, self.train_opt)

    def build_networks(self) -> dict[str, NetworkTrainer]:
        """Builds the networks and losses, and returns `trainers`."""
        raise NotImplementedError

    def build_trainer(self, net_g: torch.nn.Module) -> NetworkTrainer:
        """Puts `net_g` in training mode, and returns its trainer as `train.optim_g` configures it."""
        train_opt = self.train_opt
        return NetworkTrainer(net_g.train(), train_opt.optim_g, train_opt.accumulate, train_opt.ema_decay)

    def compute_losses(self, batch: Batch) -> LossTerms:
        """Runs `net_g` on `batch`, and returns the weighted loss terms by name, each of shape (N,)."""
        raise NotImplementedError

    def validate_datasets(self, datasets: list[ReflectionDataset]) -> None:
        """Evaluates `net_g` on `datasets`. Every rank calls it, in eval mode and with the EMA weights."""
        raise NotImplementedError

    def write_model(self, name: str) -> None:
        """Writes `models/<name>.safetensors`, in subclasses that produce a model file."""

    def feed_data(self, data: Batch | AdanecError) -> None:
        """Moves `data` to the device. Saves and raises if any rank has a stop signal or a loader error."""
        if processes.is_true_on_any_rank(bool(self.run.stop_signal)):
            self.save(0, self.iteration)
            message = f"Stopped and saved at iteration {self.iteration}; the same command resumes."
            raise RunInterrupted(message, self.run.stop_signal)
        local_error = data if isinstance(data, AdanecError) else None
        if processes.is_true_on_any_rank(local_error is not None):
            errors = [error for error in processes.gather_objects(local_error) if error is not None]
            self.save_and_raise(errors[0])
        assert isinstance(data, Batch)
        self.batch = data.to(self.device)

    def save_and_raise(self, error: AdanecError) -> NoReturn:
        """Saves, then raises `error`. After a corrupt image, the run may resume with its dataset repaired."""
        self.save(0, self.iteration)
        if not isinstance(error, CorruptDataError):
            raise error
        datasets = [*self.run.training_sets, *self.run.scored_sets]
        dataset_names = [dataset.name for dataset in datasets if error.location in dataset.locations]
        processes.run_on_rank_zero(lambda: self.run.directory.allow_repair(dataset_names))
        raise AdanecError(
            f"{error} Stopped and saved at iteration {self.iteration}; replace, remove or `exclude` that "
            "image, and the same command resumes."
        )

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        self.lr_schedule.update_rates(current_iter)

    def optimize_parameters(self, current_iter: int) -> None:
        """Runs one update of `net_g`, accumulated over `train.accumulate` micro-batches."""
        self.iteration = current_iter
        # The dropout seed is derived from the iteration, so there is no RNG state to save.
        rng = create_rng(self.options.manual_seed, current_iter, processes.get_rank())
        seed_device(self.device, int(rng.integers(2**62)))
        sample_losses = []
        is_skipped = None
        for batch in self.batch.split_evenly(self.train_opt.accumulate):
            loss_dict = self.compute_losses(batch)
            l_total = sum_terms(list(loss_dict.values()))
            sample_losses.append(l_total)
            self.record_losses(loss_dict | {"total": l_total})
            is_skipped = self.trainers["g"].accumulate_gradient(l_total.mean())
        assert is_skipped is not None
        self.skip_monitor.record_step(current_iter, self.batch.names, torch.cat(sample_losses), is_skipped)

    def record_losses(self, loss_dict: LossTerms) -> None:
        """Adds each term of `loss_dict`, of shape (N,), to the mean that is logged as `l_<name>`."""
        for name, values in loss_dict.items():
            self.loss_means.add_values(f"l_{name}", values)

    def get_current_log(self) -> dict[str, float]:
        self.skip_monitor.check_steps()
        return {key: float(value) for key, value in self.loss_means.pop_means().items()}

    def save(self, epoch: int, current_iter: int) -> None:
        """Writes the model file and the training state. BasicSR's last call has `current_iter` -1."""
        self.skip_monitor.check_steps()
        is_final = current_iter < 0
        has_unsaved_updates = self.iteration > self.last_saved_iteration

        def write_checkpoint() -> None:
            if is_final or has_unsaved_updates:
                with self.trainers["g"].use_ema_weights():
                    self.write_model("final" if is_final else str(self.iteration))
            if has_unsaved_updates:
                state = {
                    "learners": {name: trainer.get_state() for name, trainer in self.trainers.items()},
                    "streak": self.skip_monitor.consecutive_skips,
                }
                self.run.directory.write_state(self.iteration, state)

        processes.run_on_rank_zero(write_checkpoint)
        self.last_saved_iteration = self.iteration

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        for name, trainer in self.trainers.items():
            trainer.load_state(resume_state["learners"][name])
        self.iteration = resume_state["iter"]
        self.last_saved_iteration = self.iteration
        self.skip_monitor.consecutive_skips = resume_state["streak"]
        # BasicSR saves before it validates, so the run may have been interrupted between the two.
        if self.run.scored_sets and self.iteration % self.options.val.val_freq == 0:
            self.validation(self.run.scored_sets, self.iteration, None)

    def validation(
        self, dataloader: list[ReflectionDataset], current_iter: int, tb_logger: Any, save_img: bool = False
    ) -> None:
        """Validates on the datasets in `dataloader`, sharded over all ranks; BasicSR uses only rank 0."""
        if self.last_validated_iteration == self.iteration:
            return
        self.net_g.eval()
        try:
            with (
                torch.no_grad(),
                use_exact_kernels(self.device),
                # Each new image size would trigger a recompilation.
                torch.compiler.set_stance("force_eager"),
                self.trainers["g"].use_ema_weights(),
            ):
                self.validate_datasets(dataloader)
        except AdanecError as error:
            self.save_and_raise(error)
        self.net_g.train()
        self.last_validated_iteration = self.iteration
