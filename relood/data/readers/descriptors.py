"""A bounded pool of open files, for datasets with more shards than a process may open."""

import os
from collections import OrderedDict
from contextlib import suppress

_MAX_OPEN_FILES = 4096
# The rest of the open-file limit is left to the DataLoader, which uses a descriptor for each tensor in flight.
_MAX_FRACTION_OF_LIMIT = 0.25


class OpenFile:
    """A descriptor that is closed with its last reference, so eviction never closes one that a thread is reading."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


# No lock: each operation on it is atomic, and a lock that is held during a fork would block the child.
_open_files: OrderedDict[str, OpenFile] = OrderedDict()


def open_pooled_file(path: str) -> OpenFile:
    """Return an open file to read with `os.pread`, which shares no position between threads or forked workers."""
    if file := _open_files.get(path):
        return file
    capacity = max(1, min(int(os.sysconf("SC_OPEN_MAX") * _MAX_FRACTION_OF_LIMIT), _MAX_OPEN_FILES))
    with suppress(KeyError):
        while len(_open_files) >= capacity:
            _open_files.popitem(last=False)
    file = _open_files[path] = OpenFile(path)
    return file


def close_pooled_file(path: str) -> None:
    _open_files.pop(path, None)
