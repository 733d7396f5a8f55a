"""Evaluation with several device processes, or with loader workers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import relood
from relood.data.sources import load_image_list
from relood.features.cache import list_cache_entries
from relood.features.extraction import extract_features
from relood.features.options import ExtractionOptions
from tests.helpers.evaluation import TINY_TRANSFORM, compute_reference_features, get_image_sets


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path / "cache"))


@pytest.mark.slow
def test_evaluate_on_two_devices_matches_direct_computation(write_class_images, make_tiny_model, tmp_path):
    support = write_class_images(tmp_path / "support", ["ant", "bee"], count=5)
    test = write_class_images(tmp_path / "test", ["ant", "bee", "cat"], count=7, seed=1)
    model = make_tiny_model()
    results = relood.evaluate(model, detector="knn:k=1", support=support, test=test, devices=2)

    task = results.scores[0]
    support_features = F.normalize(compute_reference_features(model, load_image_list(support).paths).double())
    test_features = F.normalize(compute_reference_features(model, [results.images[i] for i in task.images]).double())
    nearest_distances = torch.cdist(test_features, support_features).amin(1).numpy()
    assert task.scores == pytest.approx(-nearest_distances, abs=1e-5)
    assert results.groups[0].auroc == pytest.approx(roc_auc_score(task.known, -nearest_distances))
    # Each process writes one shard, and the odd image count is split without padding.
    (entry,) = list_cache_entries()
    assert sorted(len(np.load(shard)) for shard in entry.directory.glob("*.npy")) == [15, 16]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Python can fork safely only on Linux")
def test_evaluate_uses_workers_in_script_without_main_guard(color_dataset, ensemble_spec, tmp_path):
    image_sets = {name: str(path) for name, path in get_image_sets(color_dataset).items()}
    script = tmp_path / "script.py"
    script.write_text(
        f"import relood\nprint('start')\nrelood.evaluate({ensemble_spec!r}, batch_size=8, workers=2, **{image_sets})\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "start\n"), process.stderr


def test_workers_deliver_batches_without_shared_memory(color_dataset, make_tiny_model, monkeypatch):
    def fail_to_allocate(*_):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", fail_to_allocate)
    paths = load_image_list(color_dataset / "test").paths
    model = make_tiny_model()
    features = extract_features(model, paths, TINY_TRANSFORM, ExtractionOptions(batch_size=8, workers=2))
    torch.testing.assert_close(features[:], compute_reference_features(model, paths))
