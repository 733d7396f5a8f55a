"""Inputs and reference outputs for tests of evaluation and of the feature cache."""

import shutil

import torch
from PIL import Image

from relood.data import datasets
from relood.data.transforms import EvaluationTransform

# The transform that `relood.evaluate` applies for the model of `make_tiny_model`.
TINY_TRANSFORM = EvaluationTransform("squash", 32)


def get_image_sets(directory):
    """Return the `support` and `test` arguments of `relood.evaluate`."""
    return {name: directory / name for name in ("support", "test")}


def copy_image_sets(source_directory, target_directory):
    """Copy the image sets, so that a test can modify them and finds none of their features cached."""
    return {
        name: shutil.copytree(path, target_directory / name) for name, path in get_image_sets(source_directory).items()
    }


def record_decoded_paths(monkeypatch):
    """Return a list that receives the path of each image that this process decodes for feature extraction."""
    paths = []
    read_image = datasets.read_image

    def record_and_read(path, *arguments):
        paths.append(path)
        return read_image(path, *arguments)

    monkeypatch.setattr(datasets, "read_image", record_and_read)
    return paths


@torch.no_grad()
def compute_reference_features(model, paths, transform=TINY_TRANSFORM):
    """Run `model` directly, without the cache, the data loader or the inference optimizations."""
    return model(torch.stack([transform(Image.open(path)) for path in paths]))
