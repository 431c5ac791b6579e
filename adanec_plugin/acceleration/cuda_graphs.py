"""CUDA graphs for frozen networks. On a small image, launching the kernels takes longer than running them."""

import gc
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# A capture costs as much as several calls, so it waits until a signature has been used this often.
EAGER_CALL_COUNT = 2
MAX_GRAPHS = 8
# Larger inputs keep the GPU busy without a graph.
MAX_GRAPH_PIXELS = 512 * 1024


def supports_graphs(network: nn.Module) -> bool:
    """Returns False if `network` has third-party modules, which may synchronize with the host."""
    packages = {type(module).__module__.partition(".")[0] for module in network.modules()}
    return packages <= {"adanec_plugin", "torch"}


class GraphCache:
    """Captures `function(images, *arguments)` once for each repeated shape and `arguments`, and replays it.

    `function` must need no gradient and must not synchronize with the host. It returns nested tensors.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.call_counts: Counter[Hashable] = Counter()
        # Signature -> (graph, its input buffer, its output buffers).
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Any]] = {}
        self.stream: torch.cuda.Stream | None = None
        self.is_capturable = True
        self.lock = threading.Lock()

    def capture_graph(self, images: Tensor, *arguments: Hashable) -> tuple[torch.cuda.CUDAGraph, Tensor, Any]:
        # Destroying an unreachable graph during the capture would invalidate it.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        input_buffer = images.clone()
        # The graphs can share their memory, because the outputs are copied after each replay.
        pool = next((other.pool() for other, *_ in self.graphs.values()), None)
        # PyTorch's default capture stream is on the first device that used it. The outer context restores the
        # current stream if the capture fails.
        stream = self.stream = self.stream or torch.cuda.Stream(images.device)
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            return graph, input_buffer, self.function(input_buffer, *arguments)

    def replay(self, images: Tensor, *arguments: Hashable) -> Any:
        """Returns the result of `function`, or None if the caller must compute it without a graph."""
        if not images.is_cuda or images[:, 0].numel() > MAX_GRAPH_PIXELS:
            return None
        signature = (images.shape, torch.is_autocast_enabled("cuda"), *arguments)
        with self.lock, torch.cuda.device(images.device):
            if signature not in self.graphs:
                if len(self.graphs) == MAX_GRAPHS or not self.is_capturable:
                    return None
                self.call_counts[signature] += 1
                if self.call_counts[signature] <= EAGER_CALL_COUNT:
                    return None
                try:
                    self.graphs[signature] = self.capture_graph(images, *arguments)
                except RuntimeError as error:
                    warnings.warn(f"The networks run without a CUDA graph: {error}", stacklevel=2)
                    self.is_capturable = False
                    return None
            graph, input_buffer, outputs = self.graphs[signature]
            input_buffer.copy_(images)
            graph.replay()
            return tree_map_only(Tensor, Tensor.clone, outputs)
