"""Progress reporting: a bar on a terminal, and separate lines in a log."""

import math
import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

# A log gets a line after this many seconds, and after each 10% of a job with at least this many items.
LOG_INTERVAL_SECONDS = 15
LONG_JOB_ITEM_COUNT = 20
LOG_LINE_FORMAT = "{desc}: {n}/{total} [{elapsed}<{remaining}]"


def track_progress[Item](items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """Yields the `total` `items`, and reports the progress on stderr under `label`."""
    if sys.stderr.isatty():
        yield from tqdm(items, label, total, leave=False, delay=0.5)
        return
    start_time = last_log_time = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        is_decile = total >= LONG_JOB_ITEM_COUNT and count % math.ceil(total / 10) == 0
        if is_decile or now - last_log_time > LOG_INTERVAL_SECONDS:
            line = tqdm.format_meter(count, total, now - start_time, prefix=label, bar_format=LOG_LINE_FORMAT)
            print(line, file=sys.stderr, flush=True)
            last_log_time = now
