"""Files of format 1, written as literals. Every later release must open them, so never edit these to pass."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file

import relood
from relood.evaluation.results import Results

MODEL_CONFIG = {
    "encoder": "test_resnet",
    "size": 32,
    "projection": None,
    "relation": None,
    "relation_outputs": 1,
    "classes": None,
    "centre_pooling": False,
}
WHITE = torch.full((1, 3, 32, 32), 255, dtype=torch.uint8)


@pytest.fixture
def weights_and_feature():
    """A model's stored weights, and its feature of a white image."""
    encoder = timm.create_model("test_resnet", num_classes=0).eval()
    weights = {f"model.encoder.{key}": tensor for key, tensor in encoder.state_dict().items()}
    weights |= {"model.mean": torch.full((3, 1, 1), 0.5), "model.std": torch.full((3, 1, 1), 0.25)}
    return weights, encoder(torch.full((1, 3, 32, 32), 2.0)).detach()


def test_checkpoint_loads(weights_and_feature, tmp_path):
    weights, feature = weights_and_feature
    torch.save({"state_dict": weights, "relood": {"format": 1, "model": MODEL_CONFIG}}, tmp_path / "last.ckpt")
    torch.testing.assert_close(relood.load_model(tmp_path)(WHITE), feature)


def test_detector_loads(weights_and_feature, tmp_path):
    weights, feature = weights_and_feature
    normalized = torch.nn.functional.normalize(feature)
    buffers = {"centre": torch.zeros(96), "whiten": torch.eye(96), "prototypes": torch.cat([-normalized, normalized])}
    tensors = (
        weights | {f"detector.{key}": tensor for key, tensor in buffers.items()} | {"threshold": torch.tensor(1.3)}
    )
    header = {
        "format": 1,
        "model": MODEL_CONFIG,
        "about": {"detector": "auto", "view": "squash", "classes": ["a", "b"]},
    }
    save_file(tensors, tmp_path / "detector", {"relood": json.dumps(header)})
    (prediction,) = relood.load(tmp_path / "detector").score(Image.new("RGB", (50, 40), "white"))
    assert (prediction.score, prediction.known, prediction.nearest_class) == (
        pytest.approx(1 + 0.5 / 2**0.5),
        True,
        "b",
    )


def test_results_load(tmp_path):
    metrics = {"model": "m", "detector": "knn", "group": "g", "accuracy": None, "comparisons": 4}
    metrics |= {"auroc": 1.0, "auroc_interval": [1, 1], "fpr95": 0.0, "fpr95_interval": [0, 0]}
    metrics |= {"fpr95_openood": 0.0, "aupr_known": 1.0, "aupr_unknown": 1.0}
    metadata = {"format": 1, "seed": 0, "models": {"m": {"resolved": "m", "config": {}}}}
    results = metadata | {
        "suite": "s",
        "signature": "0",
        "view": "squash",
        "shots": None,
        "precision": "float32",
        "scores": "s.safetensors",
    }
    results |= {"results": [metrics | {"task": "t", "draw": 0, "overlap": 0}], "groups": [metrics], "means": [metrics]}
    (tmp_path / "results.json").write_text(json.dumps(results))
    separation = {"model": "m", "r2": 0.625, "on": "classes", "count": 2, "points": [], "same": []}
    (tmp_path / "r2.json").write_text(json.dumps(metadata | {"results": [separation]}))
    scores = {"0.scores": np.array([2.0, 1.0]), "0.known": np.array([True, False]), "0.images": np.array([1, 0])}
    save_arrays(scores | {"images": np.frombuffer(b"a.jpg\0b.jpg", np.uint8)}, tmp_path / "s.safetensors")

    loaded = Results.load(tmp_path)
    assert (loaded.images, loaded.results[0].task, loaded.scores[0].scores[0]) == (["a.jpg", "b.jpg"], "t", 2)
    assert "<td>0.625</td>" in relood.report(tmp_path, tmp_path / "report.html").read_text()
