"""CPU (Gloo) collectives, which do not synchronize CUDA, and a watchdog for failed ranks."""

import itertools
import os
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, Self

import torch
import torch.distributed as dist

from relood.errors import Interrupted, UserError, summarize_error
from relood.training.network import select_gloo_interface

# Ranks can start minutes apart, but once all have reached the store, connecting takes milliseconds.
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
_CONNECT_TIMEOUT = timedelta(seconds=30)  # Gloo waits five times this for an incoming connection
_HEARTBEAT_INTERVAL_SECONDS = 0.5
_HEARTBEAT_TIMEOUT = timedelta(minutes=30)
# After a peer's failure, a rank has this long to exit by itself, with its own error.
_GRACE_PERIOD_SECONDS = 10

_group_counter = itertools.count()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def all_gather_object(value: Any) -> list[Any]:
    """Return every rank's `value`, in rank order."""
    return _all_gather(value, _get_cpu_group(dist.group.WORLD)) if is_distributed() else [value]


def broadcast_object(value: Any) -> Any:
    """Return the `value` of rank 0."""
    values = [value]
    if is_distributed():
        dist.broadcast_object_list(values, 0, _get_cpu_group(dist.group.WORLD))
    return values[0]


def all_reduce_sum(values: Sequence[float]) -> list[float]:
    """Return the element-wise sum of `values` over all ranks, in float64."""
    totals = torch.tensor(values, dtype=torch.float64)
    if is_distributed():
        dist.all_reduce(totals, group=_get_cpu_group(dist.group.WORLD))
    return totals.tolist()


def wait_for_all_ranks() -> None:
    all_reduce_sum([0])


class Watchdog:
    """Terminates this rank when another fails or dies. It would otherwise block in a collective for 30 minutes.

    Use it as a context manager around the run. It has its own process group, so ranks that a scheduler started can
    `connect` before anything can fail.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._exited = threading.Event()
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        self._has_failed = exception_type not in (None, Interrupted)
        self._exited.set()
        if self._thread:
            self._thread.join()

    def connect(self, rank: int, world_size: int) -> None:
        """Connect to the other ranks and start monitoring them, unless that has been done."""
        if world_size == 1 or self._thread:
            return
        group = _connect_gloo_group(rank, world_size)
        self._thread = threading.Thread(target=self._monitor_ranks, args=(group, rank), daemon=True)
        self._thread.start()

    def _monitor_ranks(self, group: Any, rank: int) -> None:
        cause = self._exchange_heartbeats(group)
        if cause and not self._exited.wait(_GRACE_PERIOD_SECONDS):
            print(f"relood: Rank {rank} stops, since {cause}.", file=sys.stderr, flush=True)
            os._exit(1)

    def _exchange_heartbeats(self, group: Any) -> str | None:
        """Block until a rank fails, and return the cause, or until all ranks have finished, and return None."""
        while True:
            has_exited = self._exited.wait(_HEARTBEAT_INTERVAL_SECONDS)
            counts = torch.tensor([has_exited, has_exited and self._has_failed], dtype=torch.long)
            try:
                group.allreduce([counts], timeout=_HEARTBEAT_TIMEOUT).wait()
            except RuntimeError:
                return "another rank died"
            exited_count, failed_count = counts.tolist()
            if failed_count:
                return "another rank failed"
            if exited_count == group.size():
                return None


@lru_cache(maxsize=1)
def _get_cpu_group(default_group: Any) -> Any:
    """Return the Gloo group of all ranks, which is created once for each default group."""
    # A user's own Trainer has no Watchdog to select the interface.
    select_gloo_interface(lambda address: _all_gather(address, default_group))
    return dist.new_group(backend="gloo")


def _all_gather(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def _connect_gloo_group(rank: int, world_size: int) -> dist.ProcessGroupGloo:
    """Return a group that is independent of torch's default one, after selecting the interface for all groups."""
    try:
        root_store, *_ = next(dist.rendezvous("env://", rank, world_size, timeout=_RENDEZVOUS_TIMEOUT))
        # torchrun's store outlives its workers, and one script may train several times.
        prefix = f"relood/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_group_counter)}"
        store = dist.PrefixStore(prefix, root_store)

        def gather_addresses(address: str) -> list[str]:
            store.set(f"address/{rank}", address)
            return [value.decode() for value in store.multi_get([f"address/{peer}" for peer in range(world_size)])]

        select_gloo_interface(gather_addresses)
        return dist.ProcessGroupGloo(store, rank, world_size, _CONNECT_TIMEOUT)
    except RuntimeError as error:
        raise UserError(
            f"Rank {rank} of {world_size} cannot connect to the others ({summarize_error(error)}); check that all have "
            f"started and reach MASTER_ADDR={os.environ['MASTER_ADDR']} at MASTER_PORT={os.environ['MASTER_PORT']}, "
            "or set GLOO_SOCKET_IFNAME to the interface between the nodes."
        ) from error
