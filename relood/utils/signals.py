"""SIGINT and SIGTERM handlers, and child processes that terminate with their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WATCH_STDIN_VARIABLE = "RELOOD_STOP_WHEN_STDIN_CLOSES"
"""Set by a parent that holds the write end of a command's stdin, which closes however that parent exits."""


@contextmanager
def handle_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for SIGINT and SIGTERM. Only the main thread can, so in any other this does nothing."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        previous_handlers = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def terminate_after(wait: Callable[[], object], force: bool = False) -> None:
    """Send this process SIGTERM when the blocking call `wait` returns. With `force`, exit without cleanup instead."""

    def wait_and_terminate() -> None:
        wait()
        if force:
            os._exit(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_and_terminate, daemon=True).start()


def terminate_with_parent(force: bool = False) -> None:
    """Terminate this `multiprocessing` child when its parent exits, as `terminate_after` does."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    terminate_after(parent.join, force)
