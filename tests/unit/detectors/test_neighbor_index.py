"""The FAISS index on a GPU, with a mock of FAISS and a fake CUDA device."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch

from relood.detectors.neighbor_index import NeighborIndex, _get_gpu_resources
from tests.helpers.fake_cuda import fake_cuda


@pytest.fixture
def faiss(monkeypatch):
    faiss = mock.Mock(__spec__=mock.Mock())
    faiss.get_num_gpus.return_value = 1
    faiss.StandardGpuResources.side_effect = object
    faiss.index_cpu_to_gpu.return_value.search.return_value = np.zeros((1, 1), "f4"), np.zeros((1, 1), "i8")
    monkeypatch.setitem(sys.modules, "faiss", faiss)
    _get_gpu_resources.cache_clear()
    yield faiss
    _get_gpu_resources.cache_clear()


def search_on_gpu(probes):
    with fake_cuda():
        index = NeighborIndex(1, probes)
        index.store(torch.ones(400, 8, device="cuda"))
        index(torch.ones(1, 8, device="cuda"))


def test_neighbor_index_shares_gpu_resources_between_indexes(faiss):
    search_on_gpu(probes=None)
    search_on_gpu(probes=2)
    first_resources, second_resources = (call.args[0] for call in faiss.index_cpu_to_gpu.call_args_list)
    assert first_resources is second_resources


def test_neighbor_index_sets_clustering_options_on_gpu_index(faiss):
    search_on_gpu(probes=2)
    gpu_index = faiss.index_cpu_to_gpu.return_value
    assert (gpu_index.nprobe, gpu_index.cp.max_points_per_centroid) == (2, 40)
