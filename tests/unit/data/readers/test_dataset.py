import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import relood
from relood.data.decoding import UnreadableImageError, read_image
from relood.data.readers.dataset import wrap_in_memory
from relood.data.readers.in_memory import in_memory_sources
from relood.data.sources import load_image_list
from relood.errors import UserError
from tests.helpers.packed_data import ImageDataset, list_contents


def list_pixels(samples):
    images = (read_image(path)[0].tobytes() for path in samples.paths)
    return [(samples.classes[label], image) for label, image in zip(samples.labels, images, strict=True)]


@pytest.mark.parametrize(
    "create",
    [
        ImageDataset,
        lambda root: ImageFolder(root, transforms.ToTensor()),
        lambda root: Subset(ImageDataset(root), range(30)),
        lambda root: [(Image.open(file).copy(), file.parent.name) for file in sorted(root.glob("*/*"))],
    ],
)
def test_dataset_reader_matches_class_directories(color_dataset, create):
    directory = color_dataset / "test"
    assert list_pixels(load_image_list(create(directory))) == list_pixels(load_image_list(directory))


@pytest.mark.parametrize("source_type", ["paths", "ImageFolder"])
def test_load_image_list_reads_files_of_in_memory_source(color_dataset, source_type):
    directory = color_dataset / "test"
    if source_type == "paths":
        files = sorted(directory.glob("*/*"), reverse=True)
        relative_paths = np.array([str(file.relative_to(color_dataset)) for file in files])
        source = relative_paths, [file.parent.name for file in files]
    else:
        source = ImageFolder(directory)
    samples = load_image_list(source, color_dataset)
    expected = load_image_list(directory)
    assert list(samples.paths) == list(expected.paths)
    assert list_contents(samples) == list_contents(expected)


def test_dataset_reader_numbers_classes_without_names():
    dataset = TensorDataset(torch.zeros(3, 1, 4, 4, dtype=torch.uint8), torch.tensor([10, 2, 10]))
    assert load_image_list(dataset).classes == ("2", "10")


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda root: ImageFolder(root, transforms.RandomCrop(8)), "item 0 .* remove its random transforms"),
        (lambda root: TensorDataset(torch.eye(3)[None, :, None] - 0.5, torch.zeros(1)), "item 0 .* from 0 to 1"),
        (lambda root: TensorDataset(torch.ones(1, 3, 4, 4), torch.ones(1, 2)), "must be a class name or an integer"),
        (lambda root: TensorDataset(torch.ones(1, 3, 4, 4), -torch.ones(1)), r"'-1' .*\.dataset#0"),
        (lambda root: TensorDataset(torch.ones(1, 3, 4, 4)), r"pair of \(image, label\)"),
        (lambda root: (["a.jpg", "b.jpg"], [0]), "2 paths but 1 labels"),
    ],
)
def test_dataset_reader_rejects_invalid_items(color_dataset, create, message):
    with pytest.raises(UserError, match=message):
        load_image_list(create(color_dataset / "test"))


@pytest.mark.parametrize(
    "value", [[], ["a.jpg", "b.jpg"], (["a.jpg"], ["b.jpg"]), [("key", 1)], ChainDataset([]), torch.nn.ModuleDict()]
)
def test_wrap_in_memory_leaves_other_containers(value):
    assert wrap_in_memory(value) is value


def test_feature_cache_follows_dataset_content(color_dataset, make_tiny_model):
    dataset = ImageDataset(color_dataset / "test")
    model = make_tiny_model()
    original_features = relood.embed(dataset, model=model)["features"]
    dataset.images[3] = dataset.images[29]
    features = relood.embed(dataset, model=model)["features"]
    np.testing.assert_allclose(features, original_features[[0, 1, 2, 29, *range(4, 30)]], atol=1e-5)
    assert not np.allclose(features[3], original_features[3], atol=1e-3)


def test_dataset_reader_detects_modified_item(color_dataset):
    dataset = ImageDataset(color_dataset / "test")
    samples = load_image_list(dataset)
    dataset.images[3] = dataset.images[29]
    with pytest.raises(UnreadableImageError, match="different image"):
        read_image(samples.paths[3])


def test_packed_paths_carry_dataset_through_pickle(write_class_images, tmp_path):
    samples = load_image_list(ImageDataset(write_class_images(tmp_path, ["in no other test"], count=2)))
    expected = list_pixels(samples)
    pickled = pickle.dumps(samples)
    path = samples.paths[0]
    del samples
    assert path.partition("#")[0] not in in_memory_sources
    with pytest.raises(UnreadableImageError, match="no longer in memory"):
        read_image(path)
    assert list_pixels(pickle.loads(pickled)) == expected


def test_dataset_reader_keeps_high_bit_depth_samples():
    frames = np.random.default_rng(0).integers(29_000, 29_500, (2, 8, 8), np.uint16)
    reader = pickle.loads(pickle.dumps(wrap_in_memory([(frame, "part") for frame in frames])))
    assert np.array_equal(reader.read("1").squeeze(), frames[1])
