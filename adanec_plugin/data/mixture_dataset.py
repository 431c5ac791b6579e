"""The infinite stream of training samples. A sample depends only on the seed and on its position."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..config.data import TrainingDataOptions
from ..config.options import Options
from ..registry import DATASETS
from ..utils.random_streams import create_rng
from .base_dataset import ReflectionDataset
from .builder import build_dataset, build_dataset_options
from .samples import Sample


class MixPhase(NamedTuple):
    """A range of stream positions with one mix. It consists of shuffled blocks that have the exact ratios."""

    start: int
    # The set name of each sample in a block, before shuffling.
    block: list[str]
    # Set name -> samples drawn before `start`.
    initial_counts: Counter[str]


@lru_cache(64)
def get_permutation(count: int, *labels: int | str) -> np.ndarray:
    """Returns the permutation of `range(count)` that is seeded by `labels`."""
    return create_rng(*labels).permutation(count)


@DATASETS.register
class ReflectionMixtureDataset:
    """Mixes datasets by ratio. Each dataset is sampled without replacement, one epoch at a time.

    Args:
        opt: The result of `build_mixture_options`.
        sets: The datasets of `opt["sets"]`, if they are already built.
    """

    def __init__(self, opt: dict[str, Any], sets: Sequence[ReflectionDataset] = ()) -> None:
        self.opt = opt
        self.seed = opt["seed"]
        self.data = TrainingDataOptions.model_validate(opt["data"])
        self.sets = {dataset.name: dataset for dataset in sets or map(build_dataset, opt["sets"])}
        self.phases: list[MixPhase] = []
        for iteration, mix in [(0, self.data.mix), *sorted(self.data.mix_steps, key=lambda step: step[0])]:
            start = iteration * opt["samples_per_iteration"]
            divisor = math.gcd(*mix.values())
            block = [name for name in sorted(mix) for _ in range(mix[name] // divisor)]
            initial_counts = self.select_set(start)[1] if self.phases else Counter()
            self.phases.append(MixPhase(start, block, initial_counts))

    def select_set(self, position: int) -> tuple[str, Counter[str]]:
        """Returns the set name at `position`, and the number of earlier samples from each set."""
        phase_index = bisect_right(self.phases, position, key=lambda phase: phase.start) - 1
        start, block, initial_counts = self.phases[phase_index]
        block_count, offset = divmod(position - start, len(block))
        # The label "hand" seeds the shuffle: changing it would change the samples of resumed runs.
        permutation = create_rng(self.seed, "hand", position - offset).permutation(len(block))
        shuffled_block = [block[index] for index in permutation]
        full_block_counts = Counter({name: block_count * count for name, count in Counter(block).items()})
        return shuffled_block[offset], initial_counts + full_block_counts + Counter(shuffled_block[:offset])

    def locate_sample(self, position: int) -> tuple[str, int, int]:
        """Returns the set name, the index in that set and the set's epoch at `position`."""
        name, sample_counts = self.select_set(position)
        dataset = self.sets[name]
        epoch, offset = divmod(sample_counts[name], len(dataset))
        return name, int(get_permutation(len(dataset), self.seed, name, epoch)[offset]), epoch

    def __getitem__(self, position: int) -> Sample:
        name, index, epoch = self.locate_sample(position)
        dataset = self.sets[name]
        if view_count := self.data.views:
            view = (int(create_rng(self.seed, name, index).integers(view_count)) + epoch) % view_count
            rng = create_rng("view", name, index, view)
        else:
            rng = create_rng(self.seed, "sample", position)
        sample = dataset.draw_sample(index, self.data, rng)
        sample.name = f"{name}/{sample.name}"
        return sample


def build_mixture_options(options: Options, world_size: int = 1) -> dict[str, Any]:
    """Returns the dataset options of `ReflectionMixtureDataset`, for `world_size` training processes."""
    data_options = options.training_data
    return {
        "name": "+".join(data_options.set_names),
        "type": ReflectionMixtureDataset.__name__,
        "phase": "train",
        "seed": options.manual_seed,
        "samples_per_iteration": data_options.batch_size_per_gpu * options.training.accumulate * world_size,
        "data": data_options.model_dump(mode="json"),
        "sets": [build_dataset_options(options, name, "train") for name in data_options.set_names],
    }
