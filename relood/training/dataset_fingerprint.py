"""The training set's fingerprint, computed by all ranks together."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from relood.data.samples import ImageList
from relood.fingerprints import compute_dataset_fingerprint, get_image_sizes
from relood.training.distributed import all_gather_object, broadcast_object

# On a network file system each stat waits for the server, with the GIL released.
_THREAD_COUNT = 16


def compute_fingerprint_on_ranks(images: ImageList, rank: int, world_size: int) -> str:
    """Return `compute_dataset_fingerprint(images)` on every rank. Each stats one contiguous shard of the files."""
    shard = np.array_split(np.arange(len(images)), world_size)[rank]
    chunks = [images.paths.take(indices) for indices in np.array_split(shard, _THREAD_COUNT) if len(indices)]
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        chunk_sizes = list(executor.map(get_image_sizes, chunks))
    sizes = np.concatenate([chunk for rank_chunks in all_gather_object(chunk_sizes) for chunk in rank_chunks])
    return broadcast_object(compute_dataset_fingerprint(images, sizes=sizes) if rank == 0 else None)
