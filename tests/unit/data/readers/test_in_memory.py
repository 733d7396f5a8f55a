import numpy as np

from relood.data.readers.embeddings import group_by_table, wrap_embeddings
from relood.data.readers.in_memory import in_memory_sources
from relood.data.sources import load_image_list


def test_packed_paths_keep_embeddings_registered():
    features = np.arange(6, dtype=np.float32).reshape(3, 2)
    paths = load_image_list((features, ["a", "b", "c"])).paths
    (table,) = group_by_table(paths)
    np.testing.assert_array_equal(table.features, features)
    name = table.name
    del table, paths
    assert name not in in_memory_sources


def test_register_source_replaces_data_that_was_modified_in_place():
    features = np.full((2, 2), 7, np.float32)
    table = wrap_embeddings(features)
    features[:] = 0
    assert wrap_embeddings(np.full((2, 2), 7, np.float32)) is table
    assert (table.features == 7).all()
