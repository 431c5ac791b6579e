"""Random number generators that depend only on their labels."""

import zlib

import numpy as np
from numpy.random import Generator


def create_rng(*labels: int | str) -> Generator:
    """Creates a generator whose seed is derived from `labels` alone."""
    seeds = [
        zlib.crc32(label.encode(errors="replace")) if isinstance(label, str) else label for label in labels
    ]
    return np.random.default_rng([len(seeds), *seeds])
