"""Training statistics. Values stay on their device until they are read, which avoids synchronization."""

from collections import defaultdict
from itertools import chain

from torch import Tensor

from ..runs import processes
from ..runs.run import logger
from ..utils.errors import AdanecError, format_names


class RunningMeans:
    """Means by key, over samples and ranks, since the last `pop_means`. Ranks may hold different keys."""

    def __init__(self) -> None:
        self.sums_and_counts: dict[str, tuple[Tensor, int]] = {}

    def add_values(self, key: str, values: Tensor) -> None:
        """Adds `values` (N, ...) to the mean of `key`. Non-finite values count as zero."""
        total, count = self.sums_and_counts.get(key, (0, 0))
        batch_total = values.detach().nan_to_num(0, 0, 0).sum(0)
        self.sums_and_counts[key] = (batch_total + total, count + len(values))

    def pop_means(self) -> dict[str, Tensor]:
        """Returns the means, sorted by key, and resets them. Every rank must call it."""
        local_sums = {key: (total.cpu(), count) for key, (total, count) in self.sums_and_counts.items()}
        totals: dict[str, Tensor] = {}
        counts: dict[str, int] = defaultdict(int)
        for rank_sums in processes.gather_objects(local_sums):
            for key, (total, count) in rank_sums.items():
                totals[key] = totals.get(key, 0) + total
                counts[key] += count
        self.sums_and_counts = {}
        return {key: totals[key] / counts[key] for key in sorted(totals)}


class SkippedStepMonitor:
    """Logs the samples of non-finite updates, and raises at `max_consecutive_skips` of them in a row."""

    def __init__(self, max_consecutive_skips: int) -> None:
        self.max_consecutive_skips = max_consecutive_skips
        self.consecutive_skips = 0
        self.pending_steps: list[tuple[int, list[str], Tensor, Tensor]] = []

    def record_step(
        self, iteration: int, sample_names: list[str], losses: Tensor, is_skipped: Tensor
    ) -> None:
        """Queues a step with its per-sample `losses` (N,). On a CPU, checks it immediately."""
        self.pending_steps.append((iteration, sample_names, losses.detach(), is_skipped))
        if is_skipped.is_cpu:
            self.check_steps()

    def check_steps(self) -> None:
        """Checks the queued steps. It synchronizes with the device, and every rank must call it."""
        steps = self.pending_steps
        self.pending_steps = []
        for iteration, sample_names, losses, is_skipped in steps:
            if not is_skipped:
                self.consecutive_skips = 0
                continue
            self.consecutive_skips += 1
            local_samples = list(zip(sample_names, losses.isfinite().tolist()))
            samples = list(chain.from_iterable(processes.gather_objects(local_samples)))
            non_finite_names = [name for name, is_finite in samples if not is_finite]
            # If only the gradient is non-finite, any sample of the batch may be the cause.
            names = format_names(non_finite_names or [name for name, _ in samples])
            logger.warning(f"Iteration {iteration} was skipped: a non-finite loss or gradient on {names}.")
            if self.consecutive_skips >= self.max_consecutive_skips:
                raise AdanecError(
                    f"{self.consecutive_skips} consecutive updates were not finite, the last on {names}. "
                    "Check those images, or lower train.optim_g.lr."
                )
