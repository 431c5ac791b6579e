"""Configures BasicSR's logger per run. BasicSR opens a log file only for the first run in a process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from basicsr.utils.logger import initialized_logger

from ..runs import processes
from ..runs.run import logger

FILE_ONLY_PREFIXES = (
    "\n",
    "Model [",
    "Dataset [",
    "Saving models",
    "Save the latest",
    "Start training",
    "Number of test",
)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Logs all messages to `path`, and all but BasicSR's banner, options and status lines to the console."""
    is_rank_zero = processes.get_rank() == 0
    console_handler = logging.StreamHandler()
    console_handler.addFilter(lambda record: not record.getMessage().startswith(FILE_ONLY_PREFIXES))
    console_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    handlers: list[logging.Handler] = [console_handler]
    if is_rank_zero:
        file_handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        handlers.append(file_handler)

    previous_handlers = logger.handlers
    logger.handlers = handlers
    logger.propagate = False
    logger.setLevel(logging.INFO if is_rank_zero else logging.ERROR)
    initialized_logger[logger.name] = True
    try:
        yield
    finally:
        logger.handlers = previous_handlers
        del initialized_logger[logger.name]
        for handler in handlers:
            handler.close()
