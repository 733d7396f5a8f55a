"""Encoding of cache misses into the feature cache, on one or several devices."""

import json
import multiprocessing
import pickle
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from relood.data.decode_spec import DecodeSpec
from relood.data.digests import compute_content_digest
from relood.data.samples import PackedPaths
from relood.data.transforms import ImageTransform, compute_block_contrast
from relood.errors import UserError
from relood.features.cache import ANY_DECODING, FeatureStore
from relood.features.options import ExtractionOptions
from relood.features.runner import EncoderRunner
from relood.models.model import Model
from relood.utils.device import get_default_device
from relood.utils.progress import create_progress_bar
from relood.utils.signals import terminate_with_parent

# A shard is written at least this often, which bounds the work that a killed process loses.
_FLUSH_INTERVAL_SECONDS = 10
# A shard is also written once it has about this many images.
MAX_SHARD_SIZE = 8192


@dataclass(frozen=True)
class ExtractionJob:
    """Images to encode, and the stores that receive their features.

    Attributes:
        model: A single encoder or an ensemble.
        stores: The store of each encoder to run, by its index in `model.encoders`.
        paths: The images.
        keys: Each image's cache key.
        transform: The transform that is applied to each image.
        options: The devices, precision and data loading.
    """

    model: Model
    stores: dict[int, FeatureStore]
    paths: PackedPaths
    keys: np.ndarray
    transform: ImageTransform
    options: ExtractionOptions

    def run_on_all_devices(self) -> dict[str, str]:
        """Encode all the images, and return the reason for each unreadable one, by path."""
        world_size = min(self.options.devices, len(self.paths))
        if world_size == 1:
            return self.run_rank(0, 1)
        # The ranks communicate only through the cache, so they need no process group and no padding.
        thread_count = max(1, torch.get_num_threads() // world_size)
        # Plain pickle, because torch would send each tensor through shared memory, with a file descriptor for each.
        run_rank = partial(_run_in_subprocess, pickle.dumps(self), world_size, thread_count)
        try:
            with ProcessPoolExecutor(world_size, multiprocessing.get_context("spawn")) as executor:
                failures_by_rank = executor.map(run_rank, range(world_size))
                return {path: reason for failures in failures_by_rank for path, reason in failures.items()}
        except BrokenProcessPool as error:
            raise UserError(
                "A feature extraction process died; a script that uses several devices needs "
                "`if __name__ == '__main__':`."
            ) from error

    def run_rank(self, rank: int, world_size: int) -> dict[str, str]:
        """Encode one rank's part of the images, and return the reason for each unreadable one, by path."""
        rank_indices = np.array_split(np.arange(len(self.paths)), world_size)[rank]
        paths, keys = self.paths.take(rank_indices), self.keys[rank_indices]
        device = get_default_device()
        runner = EncoderRunner(self.model, self.transform.size, self.options.precision, device, self.stores.keys())
        writers = [_ShardWriter(store) for store in self.stores.values()]
        decoding = compute_decoding_key(self.transform.decode_spec)
        failures: dict[str, str] = {}
        with create_progress_bar(enabled=rank == 0) as progress, ExitStack() as exit_stack:
            for writer in writers:
                exit_stack.callback(writer.flush)
            task_id = progress.add_task("Encoding", total=len(paths))
            batches = self.options.load_batches(paths, self.transform, device)
            for batch, outputs in runner.encode_batches(batches, len(paths)):
                failures |= {paths[index]: reason for index, reason in batch.failures.items()}
                if not len(batch.indices):
                    continue
                with runner.limit_torch_threads():
                    contrasts = compute_block_contrast(batch.pixels.to(device, non_blocking=True)).cpu().numpy()
                columns = {
                    "keys": keys[batch.indices.numpy()],
                    "digest": np.array(batch.legacy_digests),
                    "content_digest": batch.digests.clone().numpy(),
                    "contrast": contrasts,
                    "decoding": np.where(batch.depends_on_spec, decoding, ANY_DECODING),
                }
                for writer, encoder, features in zip(writers, runner.encoders, outputs, strict=True):
                    writer.add(columns | {"features": encoder.require_finite(features.cpu()).numpy()})
                progress.advance(task_id, len(batch.indices))
        return failures


def compute_decoding_key(spec: DecodeSpec) -> int:
    """Return the `decoding` of the cache records that are valid only for `spec`."""
    return compute_content_digest(json.dumps([spec.to_json(), spec.allows_stacks]).encode())


class _ShardWriter:
    """Buffers batches, and writes them to `store` as shards."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._batches: list[dict[str, np.ndarray]] = []
        self._deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS

    def add(self, columns: dict[str, np.ndarray]) -> None:
        """Buffer the arguments of `FeatureStore.add` for one batch."""
        self._batches.append(columns)
        if time.monotonic() > self._deadline or len(self._batches) * len(columns["keys"]) >= MAX_SHARD_SIZE:
            self.flush()

    def flush(self) -> None:
        batches, self._batches = self._batches, []
        if batches:
            self._store.add(**{name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]})
        self._deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS


def _run_in_subprocess(pickled_job: bytes, world_size: int, thread_count: int, rank: int) -> dict[str, str]:
    terminate_with_parent()
    torch.set_num_threads(thread_count)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    job: ExtractionJob = pickle.loads(pickled_job)
    return job.run_rank(rank, world_size)
