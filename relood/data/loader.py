"""DataLoader factories for datasets whose items are complete batches."""

import math
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Dataset

from relood.data.datasets import ImageBatchDataset
from relood.data.samplers import RankBatchSampler
from relood.data.transport import PREFETCH_FACTOR, BatchSender
from relood.errors import UserError
from relood.utils.device import get_default_worker_count
from relood.utils.signals import terminate_with_parent

if TYPE_CHECKING:
    import pytorch_lightning as pl


def create_dataloader(
    dataset: Dataset,
    worker_count: int,
    device: torch.device,
    sampler: Iterable[int] | None = None,
    in_trainer: bool = False,
) -> DataLoader:
    """Create a DataLoader that yields the items of `dataset` without batching them again.

    Args:
        dataset: A dataset whose items are batches.
        worker_count: The number of worker processes, or 0 to load in this process.
        device: The device that the batches are for. On CUDA, they arrive in pinned memory.
        sampler: The batch indices to load; by default all, in order.
        in_trainer: Whether a Trainer runs the loader. Its workers then ignore SIGINT and SIGTERM.
    """
    pin_memory = device.type == "cuda"
    return _TimedDataLoader(
        dataset,
        batch_size=None,
        collate_fn=BatchSender(pin_memory),
        sampler=sampler,
        num_workers=worker_count,
        prefetch_factor=PREFETCH_FACTOR if worker_count else None,
        # Python's default start method would import torch and the user's script again in each worker.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        pin_memory=pin_memory,
        worker_init_fn=partial(_initialize_worker, in_trainer),
        generator=torch.Generator(),  # otherwise each loader would draw from the global generator
    )


def create_rank_dataloader(dataset: ImageBatchDataset, workers: int | None, trainer: pl.Trainer | None) -> DataLoader:
    """Create a DataLoader for this rank's shard of `dataset`.

    All ranks must run the same number of batches, so the last shards may end in empty ones.
    """
    if trainer is None:
        return create_dataloader(dataset, workers or 0, torch.device("cpu"))
    batches_per_rank = math.ceil(len(dataset) / trainer.world_size)
    start = trainer.global_rank * batches_per_rank
    sampler = RankBatchSampler(range(start, start + batches_per_rank))
    worker_count = min(batches_per_rank - 1, resolve_worker_count(trainer, workers))
    return create_dataloader(dataset, worker_count, trainer.strategy.root_device, sampler, in_trainer=True)


def resolve_worker_count(trainer: pl.Trainer, workers: int | None) -> int:
    """Return `workers`, or if that is None the default for each of the trainer's devices."""
    if workers is not None:
        return workers
    return get_default_worker_count(trainer.strategy.root_device.type, trainer.num_devices)


class _TimedDataLoader(DataLoader):
    wait_seconds = 0.0
    """The total time spent waiting for batches, except each iterator's first, which includes worker start-up."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        try:
            return self._measure_waits(super().__iter__())
        except OSError as error:
            raise UserError(
                f"Cannot start the data loader's workers ({error.strerror}); "
                "free space in /dev/shm, or set `workers` (in training, data.workers) to 0."
            ) from error

    def _measure_waits(self, batches: Iterator[Any]) -> Iterator[Any]:
        request_time = None
        for batch in batches:
            if request_time is not None:
                self.wait_seconds += time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()


def _initialize_worker(in_trainer: bool, worker_id: int) -> None:
    # A normal exit would block forever, flushing the last batch into a pipe that the killed parent does not read.
    terminate_with_parent(force=True)
    if in_trainer:
        _ignore_stop_signals()


def _ignore_stop_signals() -> None:
    """Ignore SIGINT and SIGTERM, which reach every process: the parent needs its workers until it has saved.

    Only a Trainer is sure to shut such workers down. Python's own exit would wait for them forever.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
