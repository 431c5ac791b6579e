"""Sums a flat gradient over the ranks, in buckets that overlap the backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

BUCKET_ELEMENT_COUNT = 1 << 22


class GradientReducer:
    """Reduces `flat_gradient`, of which the gradients of `parameters` are consecutive views from its start.

    Ranks may use different parameters in one step, so all of them reduce the buckets in one fixed order, from
    the last parameter to the first.
    """

    def __init__(self, parameters: Sequence[Tensor], flat_gradient: Tensor) -> None:
        self.buckets: list[Tensor] = []
        self.parameter_counts: list[int] = []
        # For each bucket, the number of gradients that the current backward pass has yet to compute.
        self.pending_counts: list[int] = []
        self.requests: list[Any] = []
        start = sum(parameter.numel() for parameter in parameters)
        stop = len(flat_gradient)
        parameter_count = 0
        for parameter in reversed(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self.mark_ready, len(self.buckets)))
            start -= parameter.numel()
            parameter_count += 1
            if stop - start >= BUCKET_ELEMENT_COUNT or parameter is parameters[0]:
                self.buckets.append(flat_gradient[start:stop])
                self.parameter_counts.append(parameter_count)
                stop = start
                parameter_count = 0

    def mark_ready(self, bucket_index: int, _parameter: Tensor) -> None:
        if self.pending_counts:
            self.pending_counts[bucket_index] -= 1
            self.start_ready_buckets()

    def start_ready_buckets(self) -> None:
        while len(self.requests) < len(self.buckets) and not self.pending_counts[len(self.requests)]:
            self.requests.append(dist.all_reduce(self.buckets[len(self.requests)], async_op=True))

    @contextmanager
    def reduce_gradient(self) -> Iterator[None]:
        """A context for the last backward pass of an update. The sum is complete when it exits."""
        self.pending_counts = list(self.parameter_counts)
        self.requests = []
        yield
        self.pending_counts = [0] * len(self.buckets)
        self.start_ready_buckets()
        self.pending_counts = []
        for request in self.requests:
            request.wait()
