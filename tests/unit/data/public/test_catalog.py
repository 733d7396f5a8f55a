"""The paper's, CIFAR's and OpenOOD's benchmarks, on files in their published layouts."""

import csv
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from relood.data.decoding import read_content
from relood.data.public import open_benchmark
from relood.errors import UserError
from tests.helpers.file_trees import touch_files
from tests.helpers.public_data import find_failures, list_unknown_images

CIFAR_UNKNOWN_IMAGES = {
    "iSUN": ["iSUN/iSUN_patches/1.jpeg"],
    "LSUN-crop": ["LSUN/test/2.png"],
    "LSUN-resize": ["LSUN_resize/LSUN_resize/3.jpg"],
    "SVHN": ["svhn/test_32x32.mat#0", "svhn/test_32x32.mat#1"],
    "Textures": ["dtd/images/woven/4.jpg"],
    "Places": ["places365/test_subset/5.jpg"],
}
CIFAR_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
OPENOOD_IMAGES = {
    "train_imagenet": "images_largescale/imagenet_1k/train/n01/1.JPEG",
    "test_imagenet": "images_largescale/imagenet_1k/val/2.JPEG",
    "test_ssb_hard": "images_largescale/ssb_hard/n09/3.JPEG",
    "test_ninco": "images_largescale/ninco/glass/4 b.jpg",
    "test_inaturalist": "images_largescale/inaturalist/images/5.jpg",
    "test_textures": "images_classic/texture/woven/6.jpg",
    "test_openimage_o": "images_largescale/openimage_o/images/7.jpg",
}


@pytest.fixture(scope="module")
def paper_root(real_data_directory, tmp_path_factory):
    """The paper's real lists, with an empty file for each listed image."""
    root = tmp_path_factory.mktemp("paper")
    shutil.copytree(real_data_directory / "paper-splits", root / "splits", copy_function=shutil.copyfile)
    for list_file in (root / "splits").rglob("*.txt"):
        list_root = root if list_file.parent.name == "DTD" else root / "DomainNet"
        images = [f"{list_root}/{line.split()[0]}" for line in list_file.read_text().splitlines()]
        for directory in {image.rpartition("/")[0] for image in images}:
            Path(directory).mkdir(parents=True, exist_ok=True)
        empty_file = root / list_file.name
        empty_file.touch()
        for image in images:
            os.link(empty_file, image)
    return root


@pytest.fixture
def cross_domain_root(tmp_path):
    """Short DomainNet lists with their images, and no DTD."""
    for domain in ("real", "sketch", "painting"):
        write_paper_list(tmp_path, f"DomainNet_DG/Source_{domain.title()}.txt", "DomainNet", domain, "a")
        write_paper_list(tmp_path, f"DomainNet_DG/Target_{domain.title()}.txt", "DomainNet", domain, "ab")
    return tmp_path


@pytest.fixture
def cifar_root(tmp_path):
    def write_pickle(name, content):
        touch_files(tmp_path, name)
        (tmp_path / name).write_bytes(pickle.dumps(content, protocol=2))

    touch_files(tmp_path, *(paths[0].partition("#")[0] for paths in CIFAR_UNKNOWN_IMAGES.values()))
    savemat(tmp_path / "svhn/test_32x32.mat", {"X": np.stack(CIFAR_PIXELS, -1), "y": np.uint8([[10], [3]])})
    # A row is the red plane, then the green, then the blue.
    rows = np.array([np.concatenate([image[..., channel].ravel() for channel in range(3)]) for image in CIFAR_PIXELS])
    write_pickle("cifar-10-batches-py/batches.meta", {"label_names": ["cat", "dog"]})
    for batch in (*(f"data_batch_{number}" for number in "12345"), "test_batch"):
        write_pickle(f"cifar-10-batches-py/{batch}", {"data": rows, "labels": [1, 0]})
    write_pickle("cifar-100-python/meta", {"fine_label_names": ["cat", "dog"], "coarse_label_names": ["pet"]})
    for batch in ("train", "test"):
        write_pickle(f"cifar-100-python/{batch}", {"data": rows, "fine_labels": [1, 0], "coarse_labels": [0, 0]})
    return tmp_path


@pytest.fixture
def openood_root(tmp_path):
    for name, image in OPENOOD_IMAGES.items():
        list_file = f"benchmark_imglist/imagenet/{name}.txt"
        touch_files(tmp_path, list_file, image, f"{image}.unlisted.jpg")
        (tmp_path / list_file).write_text(f"{image.partition('/')[2]} {0 if 'imagenet' in name else -1}\n")
    return tmp_path


def write_paper_list(root, name, list_root, directory, classes):
    """Write the list `name`, with one image for each class."""
    images = [f"{directory}/{class_name}/{Path(name).stem}.jpg" for class_name in classes]
    touch_files(root / list_root, *images)
    touch_files(root / "splits", name)
    (root / "splits" / name).write_text("".join(f"{image} {label}\n" for label, image in enumerate(images)))


def test_paper_benchmark_matches_published_tasks_and_image_counts(paper_root, real_data_directory, caplog):
    suite = open_benchmark("paper", paper_root)
    rows = csv.DictReader((real_data_directory / "published.csv").read_text().splitlines())
    published = {(row["group"], row["task"]) for row in rows if row["table"] == "methods" and row["task"] != "average"}
    assert {(task.group, task.name) for task in suite.tasks} == published

    support_counts = {"texture": 1952, "real": 7230, "painting": 3954, "sketch": 3206}
    test_counts = {"texture": 3688, "real": 6161, "painting": 3195, "sketch": 3046}
    for task in suite.tasks:
        domains = task.name.split("-")
        assert len(task.support.indices) == support_counts[domains[0]]
        assert len(task.test_indices) == test_counts[domains[-1]]
        assert len(task.known.samples.classes) == (23 if task.name == "texture" else 25)
        assert Path(suite.image_paths[task.test_indices[-1]]).is_file()
    assert sum(len(task.support.indices) + len(task.test_indices) for task in suite.tasks) == 86_016
    assert (suite.name, suite.resize_mode, len(suite.image_paths)) == ("paper", "squash", 32_432)
    assert not caplog.records


def test_paper_check_names_missing_listed_image(paper_root):
    image = paper_root / "DomainNet/sketch/leg/sketch_169_000144.jpg"
    image.unlink()
    image.symlink_to("missing")
    failures = find_failures("paper", paper_root)
    image.unlink()
    image.touch()
    assert list(failures) == ["DomainNet sketch"]
    assert f"1 of 6,252 listed images are missing, such as {image};" in failures["DomainNet sketch"]


def test_paper_cross_benchmark_accepts_shorter_lists_without_dtd(cross_domain_root, caplog):
    suite = open_benchmark("paper-cross", cross_domain_root)
    assert suite.name == "paper-cross"
    assert [task.group for task in suite.tasks] == ["cross"] * 6
    assert "not the published checksum" in caplog.text


def test_paper_intra_benchmark_requires_dtd(cross_domain_root):
    with pytest.raises(UserError, match="DTD"):
        open_benchmark("paper-intra", cross_domain_root)
    write_paper_list(cross_domain_root, "DTD/in_distribution.txt", ".", "dtd/images", "a")
    write_paper_list(cross_domain_root, "DTD/out_distribution.txt", ".", "dtd/images", "ab")
    suite = open_benchmark("paper-intra", cross_domain_root)
    assert [task.name for task in suite.tasks] == ["texture", "real", "sketch", "painting"]


@pytest.mark.parametrize(
    ("name", "support_count", "test_file"), [("cifar10", 10, "test_batch"), ("cifar100", 2, "test")]
)
def test_cifar_benchmark_reads_distributed_files(cifar_root, name, support_count, test_file):
    suite = open_benchmark(name, cifar_root)
    assert (suite.name, suite.resize_mode, {task.group for task in suite.tasks}) == (name, "square", {name})
    assert list_unknown_images(suite, cifar_root) == CIFAR_UNKNOWN_IMAGES
    svhn_task = suite.tasks[3]
    known = svhn_task.known.samples
    assert len(svhn_task.support.indices) == support_count
    assert Path(known.paths[1]).name == f"{test_file}#1"
    assert [known.classes[label] for label in known.labels] == ["dog", "cat"]
    pixels = [read_content(suite.image_paths[index]) for index in svhn_task.test_indices]
    np.testing.assert_array_equal(pixels, [*CIFAR_PIXELS, *CIFAR_PIXELS])


def test_cifar_benchmark_finds_alternative_paths(cifar_root):
    (cifar_root / "svhn/test_32x32.mat").rename(cifar_root / "test_32x32.mat")
    (cifar_root / "cifar10").mkdir()
    (cifar_root / "cifar-10-batches-py").rename(cifar_root / "cifar10/cifar-10-batches-py")
    suite = open_benchmark("cifar10", cifar_root)
    assert list_unknown_images(suite, cifar_root)["SVHN"] == ["test_32x32.mat#0", "test_32x32.mat#1"]
    assert suite.tasks[0].known.samples.paths[0] == f"{cifar_root}/cifar10/cifar-10-batches-py/test_batch#0"


def test_cifar_check_names_missing_batch(cifar_root):
    (cifar_root / "cifar-10-batches-py/data_batch_4").unlink()
    assert "data_batch_4 is missing" in find_failures("cifar10", cifar_root)["CIFAR-10"]


def test_cifar_check_names_truncated_batch(cifar_root):
    os.truncate(cifar_root / "cifar-100-python/test", 1000)
    assert f"Cannot read {cifar_root}/cifar-100-python/test" in find_failures("cifar100", cifar_root)["CIFAR-100"]


def test_cifar_check_rejects_pickle_that_calls_function(cifar_root):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(cifar_root / "created"),)

    (cifar_root / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(CreatesDirectory()))
    assert "execute code (posix.mkdir)" in find_failures("cifar10", cifar_root)["CIFAR-10"]
    assert not (cifar_root / "created").exists()


def test_openood_benchmark_reads_only_listed_images(openood_root):
    suite = open_benchmark("openood-imagenet", openood_root)
    assert [(task.group, task.name) for task in suite.tasks] == [
        ("near", "SSB-hard"),
        ("near", "NINCO"),
        ("far", "iNaturalist"),
        ("far", "Textures"),
        ("far", "OpenImage-O"),
    ]
    support_image, known_image, *unknown_images = (str(openood_root / image) for image in OPENOOD_IMAGES.values())
    for task, unknown_image in zip(suite.tasks, unknown_images, strict=True):
        paths = [suite.image_paths[index] for index in (*task.support.indices, *task.test_indices)]
        assert paths == [support_image, known_image, unknown_image]


def test_openood_check_gives_url_of_missing_dataset(openood_root):
    (openood_root / OPENOOD_IMAGES["test_textures"]).unlink()
    assert "texture.zip from https://drive.google.com" in find_failures("openood-imagenet", openood_root)["Textures"]
