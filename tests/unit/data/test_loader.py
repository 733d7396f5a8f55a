import multiprocessing
import os
import select
import signal
from contextlib import suppress

import pytest
import torch

from relood.data.loader import create_dataloader

TIMEOUT_SECONDS = 20


def start_loader_and_block(notification_fd):
    """Start workers whose prefetched batches fill their pipe, and wait to be killed."""
    os.setsid()
    torch.set_num_threads(1)  # the thread pool of the test process does not survive the fork
    batches = iter(create_dataloader([(torch.zeros(200_000),)] * 20, 2, torch.device("cpu"), in_trainer=True))
    next(batches)
    os.write(notification_fd, b"started")
    signal.pause()


def read_with_timeout(pipe):
    """Return the next bytes of `pipe`, which are empty at its end, or None after the timeout."""
    readable, _, _ = select.select([pipe], [], [], TIMEOUT_SECONDS)
    return pipe.read(100) if readable else None


@pytest.mark.slow
def test_dataloader_workers_exit_when_parent_is_killed_with_full_pipe():
    read_fd, write_fd = os.pipe()
    parent = multiprocessing.get_context("fork").Process(target=start_loader_and_block, args=(write_fd,))
    parent.start()
    os.close(write_fd)
    try:
        with os.fdopen(read_fd, "rb", buffering=0) as pipe:
            assert read_with_timeout(pipe) == b"started"
            parent.kill()
            assert read_with_timeout(pipe) == b""  # the workers hold the pipe open until they exit
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        parent.kill()
        parent.join()
