"""An ordered parallel map over shrink tasks, on all cores and in bounded memory."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import batched

from relood.data.decoding import UnreadableImageError
from relood.data.writers.jpeg import ShrinkTask
from relood.utils.progress import create_progress_bar
from relood.utils.signals import terminate_with_parent

# Tasks are sent to a worker in chunks of at most this size, which amortizes the inter-process communication.
_MAX_CHUNK_SIZE = 64
# At most this many chunks are pending for each worker, which bounds the memory of their results.
_CHUNKS_PER_WORKER = 4


def map_tasks[Result](
    function: Callable[[ShrinkTask], Result], tasks: Iterable[ShrinkTask], task_count: int, failures: dict[str, str]
) -> Iterator[Result | None]:
    """Yield each task's result, or None for an unreadable image, whose path and reason are added to `failures`."""
    worker_count = max(1, min(os.process_cpu_count() or 1, task_count))
    max_pending = _CHUNKS_PER_WORKER * worker_count
    chunk_size = min(_MAX_CHUNK_SIZE, 1 + task_count // max_pending)
    chunks = batched(tasks, chunk_size, strict=False)
    pending: deque[Future[list[Result | UnreadableImageError]]] = deque()
    with _create_executor(worker_count) as executor:

        def submit_chunks() -> None:
            while len(pending) < max_pending and (chunk := next(chunks, None)):
                pending.append(executor.submit(_run_chunk, function, chunk))

        submit_chunks()  # this forks the workers, before the progress bar starts its thread
        with create_progress_bar() as progress:
            task_id = progress.add_task("Shrinking", total=task_count)
            while pending:
                results = pending.popleft().result()
                submit_chunks()
                progress.advance(task_id, len(results))
                for result in results:
                    if isinstance(result, UnreadableImageError):
                        failures[result.path] = result.reason
                        yield None
                    else:
                        yield result


def _create_executor(worker_count: int) -> Executor:
    """Prefer forked processes, which do not contend for the GIL, and which inherit shard indexes and Datasets."""
    if sys.platform != "linux" or worker_count == 1 or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(worker_count)
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker)


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):  # a Dataset may use torch, whose thread pool does not survive a fork
        torch.set_num_threads(1)
    terminate_with_parent()


def _run_chunk[Result](
    function: Callable[[ShrinkTask], Result], chunk: Iterable[ShrinkTask]
) -> list[Result | UnreadableImageError]:
    results: list[Result | UnreadableImageError] = []
    for task in chunk:
        try:
            results.append(function(task))
        except UnreadableImageError as error:
            results.append(error)
    return results
