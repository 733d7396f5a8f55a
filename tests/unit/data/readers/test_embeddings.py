import numpy as np
import pytest

from relood.data.sources import load_image_list
from relood.errors import UserError


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (([[1, 2], [3]], ["a", "b"]), "features"),
        ((np.eye(2), [["a"], ["b", "c"]]), "'labels'"),
        ({"features": np.eye(2), "labels": ["a", "b"], "relood": "[]"}, "'relood'"),
    ],
)
def test_wrap_embeddings_rejects_malformed_arrays(source, message):
    with pytest.raises(UserError, match=message):
        load_image_list(source)


def test_read_embeddings_rejects_array_that_exceeds_memory(tmp_path):
    with (tmp_path / "wide.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**30, 2**28)})
    with pytest.raises(UserError, match=r"wide\.npy .* memory"):
        load_image_list(tmp_path / "wide.npy")
