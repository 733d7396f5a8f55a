import pytest

from relood.data.public import check, find_imagenet_split, open_benchmark
from tests.helpers.file_trees import touch_files
from tests.helpers.public_data import find_failures, list_unknown_images

UNKNOWN_IMAGES = {
    "iNaturalist": ["iNaturalist/images/1.jpg"],
    "SUN": ["SUN/images/2.jpg"],
    "Places": ["Places/images/3.jpg"],
    "Textures": ["dtd/images/woven/4.jpg"],
}
LAYOUTS = [
    ("imagenet", "train", "val"),
    ("ImageNet", "train", "validation"),
    ("ILSVRC2012", "ILSVRC2012_img_train", "ILSVRC2012_img_val"),
    ("imagenet", "ILSVRC/Data/CLS-LOC/train", "ILSVRC/Data/CLS-LOC/val"),
    ("ILSVRC", "Data/CLS-LOC/train", "Data/CLS-LOC/val"),
    (".", "train", "val"),
]


@pytest.fixture
def data_root(tmp_path):
    touch_files(tmp_path, *(files[0] for files in UNKNOWN_IMAGES.values()))
    return tmp_path


@pytest.fixture(params=LAYOUTS, ids="/".join)
def imagenet_directories(request, data_root):
    """The ImageNet directory under `data_root`, and its training and validation directories."""
    name, train, validation = request.param
    directory = data_root / name
    touch_files(directory, f"{train}/n02/a.JPEG", f"{train}/n01/b.JPEG", f"{validation}/c.JPEG")
    return directory, directory / train, directory / validation


def test_find_imagenet_split_supports_common_layouts(data_root, imagenet_directories):
    directory, train_directory, validation_directory = imagenet_directories
    for root in (directory, data_root):
        assert find_imagenet_split(root, "train") == train_directory
        assert find_imagenet_split(root, "val") == validation_directory


def test_find_imagenet_split_ignores_other_directories(tmp_path):
    touch_files(tmp_path, "bus/1.jpg", "train/1.jpg", "val", "imagenet100/train/n01/1.JPEG")
    assert find_imagenet_split(tmp_path, "train") is None
    assert find_imagenet_split(tmp_path, "val") is None
    assert find_imagenet_split(tmp_path / "missing", "train") is None


def test_open_benchmark_supports_common_imagenet_layouts(data_root, imagenet_directories):
    _, _, validation_directory = imagenet_directories
    suite = open_benchmark("imagenet", data_root)
    assert (suite.name, suite.resize_mode) == ("imagenet", "crop")
    assert list_unknown_images(suite, data_root) == UNKNOWN_IMAGES
    for task in suite.tasks:
        assert task.group == "imagenet"
        assert task.support.samples.classes == ("n01", "n02")
        assert list(task.known.samples.paths) == [str(validation_directory / "c.JPEG")]


def test_open_benchmark_reads_kaggle_validation_labels(data_root):
    touch_files(data_root / "ILSVRC/Data/CLS-LOC", "train/n01440764/1.JPEG", "val/v_1.JPEG", "val/v_2.JPEG")
    table = "ImageId,PredictionString\nv_2,n01440764 1 2 3 4 n01440764 5 6 7 8 \nv_1,n03995372 1 2 3 4 \n"
    (data_root / "LOC_val_solution.csv").write_text(table)
    known = open_benchmark("imagenet", data_root).tasks[-1].known.samples
    assert [known.classes[label] for label in known.labels] == ["n03995372", "n01440764"]


def test_check_accepts_imagenet_subset_without_other_datasets(tmp_path):
    touch_files(tmp_path, "imagenet/train/n01/1.JPEG", "imagenet/train/n01/2.JPEG")
    (status,) = (status for status in check("imagenet", tmp_path) if status.ok)
    assert (status.name, status.path, status.as_published) == ("ImageNet train", tmp_path / "imagenet/train", False)
    assert status.detail == "2 images, where the published set has 1,281,167"


@pytest.mark.parametrize("leftover", ["n02.tar", "n02/.keep"])
def test_check_detects_partly_extracted_imagenet(data_root, leftover):
    touch_files(data_root / "imagenet", "train/n01/1.JPEG", "val/1.JPEG", f"train/{leftover}")
    failures = find_failures("imagenet", data_root)
    assert list(failures) == ["ImageNet train"]
    assert "partly extracted" in failures["ImageNet train"]
