import os
import shutil

import numpy as np

from relood import fingerprints
from relood.data.sources import load_image_list


def test_dataset_fingerprint_covers_size_of_unhashed_files(color_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MAX_HASHED_BYTES", 20_000)
    images = load_image_list(shutil.copytree(color_dataset / "train", tmp_path / "train"))
    distinct_fingerprints = set()
    for index in np.random.default_rng(0).choice(len(images), 5, replace=False):
        distinct_fingerprints.add(fingerprints.compute_dataset_fingerprint(images))
        os.truncate(images.paths[index], 100)
    assert len(distinct_fingerprints) == 5
