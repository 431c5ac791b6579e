"""The training data loader. Samples depend on the iteration, not on epochs, workers or resume points."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from ..config.data import TrainingDataOptions
from ..data.device_sampler import DeviceSampler
from ..data.mixture_dataset import ReflectionMixtureDataset
from ..data.samples import Batch
from ..runs import processes
from ..utils.errors import AdanecError
from ..utils.extensions import IMPORTED_EXTENSIONS, import_extension

MIN_AUTO_WORKERS = 2
MAX_AUTO_WORKERS = 8


@dataclass
class SampleIndices:
    """A batch that the training device builds: its first position, and each sample's set name and index."""

    position: int
    entries: list[tuple[str, int]]


class BatchDataset(Dataset):
    """Maps a zero-based iteration to this rank's batch from `mixture`, or to the error from loading it."""

    def __init__(self, mixture: ReflectionMixtureDataset) -> None:
        self.mixture = mixture
        self.rank = processes.get_rank()
        self.world_size = processes.get_world_size()

    def __getitem__(self, iteration: int) -> Batch | SampleIndices | AdanecError:
        batch_size = self.mixture.opt["samples_per_iteration"] // self.world_size
        start = (iteration * self.world_size + self.rank) * batch_size
        positions = range(start, start + batch_size)
        if self.mixture.data.on_device:
            entries = [self.mixture.locate_sample(position)[:2] for position in positions]
            return SampleIndices(start, entries)
        try:
            return Batch.from_samples([self.mixture[position] for position in positions])
        except AdanecError as error:
            # If a worker raised it, DataLoader would add a traceback to the message.
            return error


@contextmanager
def fork_workers() -> Iterator[None]:
    """On Linux, makes every data loader fork its workers, BasicSR's own too.

    Python 3.14's default is a fork server. Its workers lack what `--import` loaded, import PyTorch again, and
    outlive a killed trainer, because PyTorch watches only their direct parent.
    """
    previous_method = multiprocessing.get_start_method(allow_none=True)
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous_method, force=True)


def initialize_worker(extensions: Sequence[str], _worker_id: int) -> None:
    """Prepares a loader worker. Unless it was forked, it imports the user's `extensions` again."""
    if multiprocessing.get_start_method() != "fork":
        for name in extensions:
            import_extension(name)
    # The main process saves first, and then terminates its workers.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    cv2.setNumThreads(0)


def resolve_worker_count(data_opt: TrainingDataOptions, device: torch.device) -> int:
    """Returns `num_worker_per_gpu`, or for `auto` enough workers to keep `device` busy."""
    if data_opt.num_worker_per_gpu != "auto":
        return data_opt.num_worker_per_gpu
    if data_opt.on_device:
        return 0
    if device.type == "cpu":
        return MIN_AUTO_WORKERS
    # OpenCV's count respects the affinity mask and the cgroup's quota.
    core_count = cv2.getNumberOfCPUs() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count - 1, MIN_AUTO_WORKERS), MAX_AUTO_WORKERS)


class BatchStream:
    """Is both `train_loader` and `train_sampler`. BasicSR calls `iter` twice, and gets one iterator."""

    def __init__(self, batches: Iterator[Batch | AdanecError]) -> None:
        self.batches = batches

    def set_epoch(self, epoch: int) -> None:
        """Does nothing, because the whole run is one epoch."""

    def __iter__(self) -> Iterator[Batch | AdanecError]:
        return self.batches


@contextmanager
def open_batch_stream(
    mixture: ReflectionMixtureDataset, iterations: range, device: torch.device
) -> Iterator[BatchStream]:
    """Yields the batches of `mixture` for `iterations`, and shuts down the workers on exit."""
    loader = DataLoader(
        BatchDataset(mixture),
        batch_size=None,
        sampler=iterations,
        num_workers=resolve_worker_count(mixture.data, device),
        worker_init_fn=partial(initialize_worker, tuple(IMPORTED_EXTENSIONS)),
        pin_memory=device.type == "cuda",
    )
    device_sampler = DeviceSampler(mixture, device) if mixture.data.on_device else None
    loader_iterator = iter(loader)
    try:
        if device_sampler:
            yield BatchStream(
                device_sampler.build_batch(indices.position, indices.entries) for indices in loader_iterator
            )
        else:
            yield BatchStream(loader_iterator)
    finally:
        if loader.num_workers:
            loader_iterator._shutdown_workers()  # type: ignore[attr-defined]
