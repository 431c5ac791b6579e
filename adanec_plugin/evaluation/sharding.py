"""Distributed evaluation, in which each sample of a dataset is processed by exactly one rank."""

from collections.abc import Callable

from tqdm import tqdm

from ..data.base_dataset import ReflectionDataset
from ..data.samples import Sample
from ..runs import processes


def map_samples[Value](dataset: ReflectionDataset, function: Callable[[Sample, int], Value]) -> list[Value]:
    """Returns `function(sample, index)` for every sample of `dataset`, in order, on all ranks."""
    rank = processes.get_rank()
    local_indices = range(rank, len(dataset), processes.get_world_size())
    # With disable=None, tqdm is shown only on a terminal.
    progress = tqdm(local_indices, dataset.name, leave=False, delay=2, disable=True if rank > 0 else None)
    shards = processes.run_on_all_ranks(lambda: [function(dataset[index], index) for index in progress])
    return [shards[index % len(shards)][index // len(shards)] for index in range(len(dataset))]
