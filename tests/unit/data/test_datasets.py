import pytest
import torch

from relood.data.augmentation import Augmentation
from relood.data.datasets import ImageBatchDataset, TrainingBatchDataset
from relood.data.samplers import BatchContext, InBatchPairSampler
from relood.data.samples import PackedPaths
from relood.data.sources import load_image_list
from relood.data.transforms import EvaluationTransform


@pytest.fixture(scope="module")
def load_training_inputs(color_dataset):
    samples = load_image_list(color_dataset / "train")
    augmentation = Augmentation(blur=0.5, rand_augment=9)

    def load_inputs(seed=0, batch_index=5, rank=0):
        context = BatchContext(seed, 0, rank, 2)
        return TrainingBatchDataset(samples, InBatchPairSampler(8, 4, 3), augmentation, 24, context)[batch_index].inputs

    return load_inputs


def test_training_batch_does_not_depend_on_global_generator(load_training_inputs):
    torch.manual_seed(1)
    expected = load_training_inputs()
    torch.manual_seed(2)
    assert torch.equal(load_training_inputs(), expected)


@pytest.mark.parametrize("change", [{"seed": 1}, {"batch_index": 6}, {"rank": 1}], ids=["seed", "batch_index", "rank"])
def test_training_batch_depends_on_context(load_training_inputs, change):
    assert not torch.equal(load_training_inputs(**change), load_training_inputs())


@pytest.fixture(scope="module")
def dataset_with_missing_image(color_dataset):
    paths = [str(color_dataset / f"test/ant/{name}.png") for name in ("0", "1", "2", "missing", "3")]
    return ImageBatchDataset(PackedPaths(paths), EvaluationTransform("squash", 8), batch_size=3)


def test_image_batch_dataset_reports_unreadable_image_by_index(dataset_with_missing_image):
    batch = dataset_with_missing_image[1]
    assert list(batch.failures) == [3]
    assert batch.indices.tolist() == [4]
    assert batch.pixels.shape == (1, 3, 8, 8)


def test_image_batch_dataset_returns_empty_batch_past_end(dataset_with_missing_image):
    assert len(dataset_with_missing_image) == 2
    batch = dataset_with_missing_image[2]
    assert (len(batch.pixels), len(batch.indices), batch.failures) == (0, 0, {})
