import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relood.data.samples import ImageList, PackedPaths


@given(st.lists(st.text("ab/#é\udcff"), min_size=1), st.data())
def test_packed_paths_take_matches_list_indexing(names, data):
    indices = data.draw(st.lists(st.integers(0, len(names) - 1)))
    paths = PackedPaths(names).take(np.array(indices))
    expected = [names[index] for index in indices]
    assert list(paths) == expected
    assert list(PackedPaths.from_arrays(paths.to_arrays())) == expected


def test_packed_paths_store_no_object_per_path():
    names = [f"/data/é{index}.jpg" for index in range(1000)]
    paths = pickle.loads(pickle.dumps(PackedPaths(names)))
    assert list(paths) == names
    assert {type(value) for value in vars(paths).values()} == {bytes, np.ndarray}


def test_map_labels_matches_normalized_class_names():
    support = ImageList.from_class_names(["1.png", "2.png", "3.png"], ["cafe\u0301", "Sea_Lion", "zebra"])
    test = ImageList.from_class_names(["4.png", "5.png", "6.png"], ["ant", "café", "sea lion"])
    assert test.map_labels(support.classes).tolist() == [-1, 1, 0]


@pytest.mark.parametrize("path", ["/data/dog/1.jpg", "/data/dog.tar#1.jpg", "/data/all.tar#root/dog/1.jpg"])
def test_get_display_names_replaces_number_with_directory_name(path):
    samples = ImageList.from_class_names([path, "/data/other/2.jpg"], ["7", "cat"])
    assert samples.get_display_names() == ["dog", "cat"]
