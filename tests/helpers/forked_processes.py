"""Processes that are forked from a server which has imported the training code, and so skip seconds of imports."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from relood.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED_MODULES = ["relood.training.train", __name__]


class ForkedProcess:
    """Runs `function(*arguments)` in a new session, and exits with its result. The interface is like `Popen`'s.

    It has this process's working directory and environment, with `variables` added, and one torch thread.
    """

    def __init__(self, function, *arguments, variables=None):
        descriptor, self._output_path = tempfile.mkstemp()
        os.close(descriptor)
        environment = os.environ | (variables or {})
        _CONTEXT.set_forkserver_preload(_PRELOADED_MODULES)
        self._process = _CONTEXT.Process(target=_run_child, args=(function, arguments, environment, self._output_path))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        Path(self._output_path).unlink()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=120):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout, self.read_output())
        return self.poll()

    def read_output(self):
        """Return stdout and stderr together."""
        return Path(self._output_path).read_text()


def run_forked(function, arguments_by_process, variables_by_process):
    """Run `function(argument)` in one process for each argument, and return each one's exit status and output."""
    with ExitStack() as stack:
        processes = [
            stack.enter_context(ForkedProcess(function, argument, variables=variables))
            for argument, variables in zip(arguments_by_process, variables_by_process, strict=True)
        ]
        return [(process.wait(), process.read_output()) for process in processes]


def run_relood_command(command):
    """Run a command line that starts with `python -m relood` in this process, and return its exit status."""
    assert command[:3] == [sys.executable, "-m", "relood"]
    return main(command[3:])


def _run_child(function, arguments, environment, output_path):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    torch.set_num_threads(1)
    sys.exit(function(*arguments))
