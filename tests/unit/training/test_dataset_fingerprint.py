import threading
from unittest import mock

import numpy as np
import pytest

from relood.data.sources import load_image_list
from relood.fingerprints import compute_dataset_fingerprint, get_image_sizes
from relood.training import dataset_fingerprint


@pytest.mark.parametrize("world_size", [1, 3])
def test_compute_fingerprint_on_ranks_stats_each_file_once_in_threads(color_dataset, monkeypatch, world_size):
    images = load_image_list(color_dataset / "train")
    visited_paths = []
    values_by_rank = {}

    def record_sizes(paths):
        assert threading.current_thread() is not threading.main_thread()
        visited_paths.extend(paths)
        return get_image_sizes(paths)

    def gather_values(value):
        values_by_rank[rank] = value
        return [values_by_rank[peer] for peer in sorted(values_by_rank)]

    fingerprint_spy = mock.Mock(wraps=compute_dataset_fingerprint)
    monkeypatch.setattr(dataset_fingerprint, "get_image_sizes", record_sizes)
    monkeypatch.setattr(dataset_fingerprint, "all_gather_object", gather_values)
    monkeypatch.setattr(dataset_fingerprint, "compute_dataset_fingerprint", fingerprint_spy)
    for rank in reversed(range(world_size)):
        fingerprint = dataset_fingerprint.compute_fingerprint_on_ranks(images, rank, world_size)

    assert sorted(visited_paths) == sorted(images.paths)
    assert fingerprint == compute_dataset_fingerprint(images)
    np.testing.assert_array_equal(fingerprint_spy.call_args.kwargs["sizes"], get_image_sizes(images.paths))
