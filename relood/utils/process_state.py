"""Temporary changes to process-wide state, which a library call must restore for its caller."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def set_log_level(level: int, *logger_names: str) -> Iterator[None]:
    """Set the level of the named loggers, and restore each on exit."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, logger_names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore what training changes on exit: the global random generators, torch's flags and the SIGTERM handler."""
    import numpy as np
    import torch

    with ExitStack() as stack:
        # Reading a GPU's generator would initialize CUDA.
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(devices, device_type="cuda"))
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        handler = signal.getsignal(signal.SIGTERM)  # None if it was not installed from Python
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)
        yield
