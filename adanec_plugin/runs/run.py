"""The context that a model receives as `opt["run"]`, and the handling of stop signals."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from ..config.options import Options
from ..data.base_dataset import ReflectionDataset
from ..utils.errors import AdanecError
from .directory import RunDirectory

logger = logging.getLogger("basicsr")


@dataclass(repr=False)
class Run:
    """The validated options, directory, device and datasets of a running stage."""

    options: Options
    directory: RunDirectory
    device: torch.device
    training_sets: list[ReflectionDataset]
    # The validation or test sets.
    scored_sets: list[ReflectionDataset]
    # TensorBoard's writer, on rank 0 only.
    tb_logger: Any = None
    # The number of the last stop signal received, or 0.
    stop_signal: int = 0

    @classmethod
    def from_basicsr_options(cls, opt: dict[str, Any]) -> "Run":
        """Returns `opt["run"]`, which is missing if BasicSR's own scripts built `opt`."""
        if "run" not in opt:
            raise AdanecError("AdaNEC's models must be run by tools/train.py, tools/test.py or `adanec`.")
        return opt["run"]

    def __deepcopy__(self, memo: dict) -> Self:
        # BasicSR's `build_model` deep-copies `opt`.
        return self

    def __repr__(self) -> str:
        return "see options.yml"

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defers SIGTERM and SIGINT until the model has saved. A second SIGINT interrupts immediately."""

        def request_stop(signal_number: int, _frame: object) -> None:
            if self.stop_signal == signal_number == signal.SIGINT:
                raise KeyboardInterrupt
            self.stop_signal = signal_number

        previous_handlers = {}
        # Only the main thread can install signal handlers.
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[signal_number] = signal.signal(signal_number, request_stop)
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
