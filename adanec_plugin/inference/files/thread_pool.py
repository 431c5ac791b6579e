"""A thread pool that decodes and encodes images while the main thread runs the networks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any


def map_with_main_thread[Item, Call: Callable[[], Any], Result](
    process_item: Callable[[Item, Callable[[Call], Any]], Result],
    items: Sequence[Item],
    thread_count: int,
    prepare_calls: Callable[[list[Call]], None],
) -> Iterator[tuple[int, Result]]:
    """Yields (index, `process_item(item, run_on_main_thread)`) for each of `items`, in order of completion.

    `run_on_main_thread` calls its argument on the main thread, and returns the result to the worker thread.
    That serializes the networks, and lets KeyboardInterrupt stop them.
    `prepare_calls` receives all calls that are waiting, before any of them runs.
    """
    # Holds (function, future for its result) for a call, and (None, the item's future) for a finished item.
    events: SimpleQueue[tuple[Call | None, Future]] = SimpleQueue()
    shutdown_future: Future = Future()

    def run_on_main_thread(function: Call) -> Any:
        result_future: Future = Future()
        events.put((function, result_future))
        wait([result_future, shutdown_future], return_when=FIRST_COMPLETED)
        return result_future.result(timeout=0)

    pool = ThreadPoolExecutor(thread_count)
    try:
        pending_indices = {
            pool.submit(process_item, item, run_on_main_thread): index for index, item in enumerate(items)
        }
        for future in pending_indices:
            future.add_done_callback(lambda completed_future: events.put((None, completed_future)))
        while pending_indices:
            waiting_events = deque(events.get() for _ in range(max(events.qsize(), 1)))
            prepare_calls([function for function, _ in waiting_events if function])
            while waiting_events:
                function, future = waiting_events.popleft()
                if function is None:
                    yield pending_indices.pop(future), future.result()
                    continue
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
                # Release the call's images before blocking on the queue.
                del function, future
    finally:
        shutdown_future.set_result(None)
        pool.shutdown(cancel_futures=True)
