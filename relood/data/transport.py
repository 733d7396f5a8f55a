"""Transfer of batches from data loader workers to the main process, through reused shared memory."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import get_worker_info

PREFETCH_FACTOR = 2
"""The number of batches that each worker loads ahead."""

# Below this, the queue's pipe is faster than passing a file descriptor.
_MIN_SHARED_BYTES = 1 << 20
# Buffers are overallocated by this factor, since batches of crops vary in size and a smaller buffer must be replaced.
_HEADROOM = 1.125
# A buffer's size is a multiple of the largest element size, so that it can be viewed as any dtype.
_MAX_ELEMENT_BYTES = 8

_receiver_state = threading.local()


class BatchSender:
    """A `collate_fn` that sends the pixels of each batch through shared memory that the worker reuses.

    By default each batch gets new shared memory, and its page faults take almost as long as decoding small JPEGs.
    The main process copies a batch out as it arrives, so a worker needs one buffer for each batch that it prefetches.

    Args:
        pin_memory: Whether that copy goes into page-locked memory, which saves the loader a second one.
    """

    def __init__(self, pin_memory: bool) -> None:
        self._pin_memory = pin_memory and torch.accelerator.is_available()
        self._buffers: deque[list[Tensor]] = deque([] for _ in range(PREFETCH_FACTOR))

    def __call__(self, batch: Any) -> Any:
        if get_worker_info() is None:
            return batch
        self._buffers.rotate()
        reusable, self._buffers[0] = self._buffers[0], []
        return apply_to_collection(batch, Tensor, self._send_tensor, reusable)

    def _send_tensor(self, tensor: Tensor, reusable: list[Tensor]) -> _DeferredCall:
        buffer = _acquire_buffer(tensor.nbytes, reusable) if tensor.nbytes >= _MIN_SHARED_BYTES else None
        if buffer is None:  # an array is pickled into the pipe, where a tensor would get shared memory of its own
            return _DeferredCall(torch.from_numpy, tensor.numpy())
        self._buffers[0].append(buffer)
        strides = torch.empty_like(tensor, device="meta").stride()
        shared = buffer.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)
        return _DeferredCall(_receive_tensor, shared, self._pin_memory, os.getpid())


class _DeferredCall:
    """Unpickles as `function(*arguments)`, which the receiving process calls."""

    def __init__(self, function: Callable[..., Tensor], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _acquire_buffer(byte_count: int, reusable: list[Tensor]) -> Tensor | None:
    """Pop the next `reusable` buffer, or allocate one if that is too small. Return None if shared memory is full."""
    if reusable and len(buffer := reusable.pop(0)) >= byte_count:
        return buffer
    capacity = int(_HEADROOM * byte_count) // _MAX_ELEMENT_BYTES * _MAX_ELEMENT_BYTES
    try:
        return torch.empty(capacity, dtype=torch.uint8).share_memory_()
    except RuntimeError:  # /dev/shm is full, as a container's often is
        return None


def _receive_tensor(shared: Tensor, pin_memory: bool, worker_pid: int) -> Tensor:
    if pin_memory:
        # torch maps a buffer again, page by page, unless a reference survives. These end with the pinning thread.
        mapped_buffers = vars(_receiver_state).setdefault(str(worker_pid), deque(maxlen=PREFETCH_FACTOR))
        mapped_buffers.append(shared)
    return torch.empty_like(shared, pin_memory=pin_memory).copy_(shared)
