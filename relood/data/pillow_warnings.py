"""A thread-safe context that ignores the warnings of Pillow."""

import os
import threading
import warnings
from contextlib import ExitStack


class _PillowWarningFilter:
    """Ignores Pillow's warnings, of its own size limit and of corrupt EXIF, while any thread decodes.

    Each thread cannot enter its own `catch_warnings`: overlapping ones restore each other's filters.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):  # another thread may hold the lock during a fork
            os.register_at_fork(after_in_child=self._reset)

    def __enter__(self) -> None:
        with self._lock:
            if not self._thread_count:
                self._exit_stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
            self._thread_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._thread_count -= 1
            if not self._thread_count:
                self._exit_stack.close()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._thread_count = 0
        self._exit_stack = ExitStack()


ignore_pillow_warnings = _PillowWarningFilter()
