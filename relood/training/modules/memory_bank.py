"""The cross-batch memory of model.replay, which gives the relation head more pairs without encoding more images."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from relood.data.datasets import Batch, BatchIndices
from relood.data.samplers import count_distinct_pairs, sample_pairs
from relood.data.samples import ClassIndex
from relood.training.distributed import broadcast_object, is_distributed


class MemoryBank(nn.Module):
    """The features of the last `capacity` distinct images of rank 0, newest first.

    Its buffers are identical on all ranks, so one checkpoint restores them. Pairs are sampled from a host copy of
    `rows` and `labels`, since reading the buffers would synchronize CUDA at every step.

    Attributes:
        features: The stored features (capacity, feature_dim).
        labels: Their labels (capacity,).
        rows: Their images' indices in the training set (capacity,), or −1 for an empty slot.
    """

    def __init__(self, capacity: int, feature_dim: int) -> None:
        super().__init__()
        self.features = nn.Buffer(torch.zeros(capacity, feature_dim))
        self.labels = nn.Buffer(torch.zeros(capacity, dtype=torch.long))
        self.rows = nn.Buffer(torch.full((capacity,), -1))
        # The image indices and the labels of the filled slots, as (2, filled slots).
        self._host_entries = np.empty((2, 0), np.int64)
        self.register_load_state_dict_post_hook(MemoryBank._copy_buffers_to_host)

    def forward(self, features: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        """Store the batch's `features`, and return both with as many pairs again from the bank, in the same balance.

        The added pairs send no gradient to the encoder. None are added until the bank can form pairs of both labels.
        """
        original = batch.host_indices
        self._store(features.detach(), original)
        bank_indices, bank_labels = self._host_entries
        slots_by_class = ClassIndex(np.unique(bank_labels, return_inverse=True)[1])
        if not len(bank_labels) > len(slots_by_class) >= 2:
            return features, batch

        same_count = int((np.diff(original.labels[original.pairs]) == 0).sum())
        rng = np.random.default_rng(original.indices.tolist())
        slot_pairs = sample_pairs(slots_by_class, same_count, len(original.pairs) - same_count, rng)
        slots, added_pairs = np.unique(slot_pairs, return_inverse=True)
        extended = BatchIndices(
            np.concatenate([original.indices, bank_indices[slots]]),
            np.concatenate([original.labels, bank_labels[slots]]),
            np.concatenate([original.pairs, added_pairs + len(features)]),
        )
        extended_batch = batch._replace(
            indices=self._to_device(extended.indices),
            labels=self._to_device(extended.labels),
            pairs=self._to_device(extended.pairs),
            distinct_pair_count=count_distinct_pairs(extended.indices[extended.pairs]),
            host_indices=extended,
        )
        added_features = self.features[self._to_device(slots)].to(features)
        return torch.cat([features, added_features]), extended_batch

    def _store(self, features: Tensor, host_indices: BatchIndices) -> None:
        """Prepend the batch of rank 0. An image replaces its older entry, so that it is never paired with itself."""
        new_entries = broadcast_object(np.stack([host_indices.indices, host_indices.labels]))
        new_features = features.to(self.features, copy=True)
        if is_distributed():
            dist.broadcast(new_features.resize_(new_entries.shape[1], new_features.shape[1]), 0)
        entries = np.hstack([new_entries, self._host_entries])
        _, newest_occurrences = np.unique(entries[0], return_index=True)
        kept = np.sort(newest_occurrences)[: len(self.rows)]
        self._host_entries = entries[:, kept]
        self.features[: len(kept)] = torch.cat([new_features, self.features])[self._to_device(kept)]
        self.rows[: len(kept)], self.labels[: len(kept)] = self._to_device(self._host_entries)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.features.device, non_blocking=True)

    def _copy_buffers_to_host(self, incompatible_keys: Any) -> None:
        entries = torch.stack([self.rows, self.labels]).cpu().numpy()
        self._host_entries = entries[:, entries[0] >= 0]
