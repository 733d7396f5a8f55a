"""Downloading and extracting resources, through `prepare`."""

import hashlib
from dataclasses import replace

import pytest

from relood.data.public import BENCHMARKS, check, prepare
from tests.helpers.file_trees import read_tree
from tests.helpers.public_data import create_tar, create_zip, index_by_name

DTD_URL = "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz"
DTD_FILES = {"dtd/images/banded/1.jpg": b"1", "dtd/images/banded/2.jpg": b"2", "dtd/images/woven/3.jpg": b"3"}

pytestmark = pytest.mark.usefixtures("server")


@pytest.fixture
def patch_resource(monkeypatch):
    """A function that gives one resource of a benchmark the checksum of `content`, and other field values."""

    def patch(benchmark, name, content, **fields):
        checksum = f"md5:{hashlib.md5(content).hexdigest()}"
        resources = tuple(
            replace(resource, origin=replace(resource.origin, checksum=checksum), **fields)
            if resource.name == name
            else resource
            for resource in BENCHMARKS[benchmark].resources
        )
        monkeypatch.setitem(BENCHMARKS, benchmark, replace(BENCHMARKS[benchmark], resources=resources))

    return patch


@pytest.fixture
def dtd_archive(patch_resource):
    content = create_tar(DTD_FILES)
    patch_resource("imagenet", "DTD", content, image_count=3)
    return content


def test_prepare_continues_after_failed_downloads(server, dtd_archive, tmp_path):
    server.files[DTD_URL] = dtd_archive
    statuses = prepare("imagenet", tmp_path / "new")
    assert [status.name for status in statuses if status.ok] == ["DTD"]
    assert DTD_FILES.items() <= read_tree(tmp_path / "new").items()
    requested_files = [url.rpartition("/")[2] for url, _ in server.requests]
    assert requested_files == ["iNaturalist.tar.gz", "SUN.tar.gz", "Places.tar.gz", "dtd-r1.0.1.tar.gz"]


def test_prepare_explains_how_to_supply_missing_files(tmp_path):
    statuses = index_by_name(prepare("imagenet", tmp_path))
    assert "404" in statuses["SUN"].detail
    assert str(tmp_path / "SUN.tar.gz") in statuses["SUN"].detail
    assert "ILSVRC2012_img_val.tar from https://image-net.org" in statuses["ImageNet val"].detail


def test_prepare_skips_complete_dataset_without_archive(server, dtd_archive, tmp_path):
    server.files[DTD_URL] = dtd_archive
    prepare("imagenet", tmp_path)
    (tmp_path / "dtd-r1.0.1.tar.gz").unlink()
    server.requests.clear()
    assert index_by_name(prepare("imagenet", tmp_path))["DTD"].ok
    assert (DTD_URL, None) not in server.requests


def test_prepare_completes_partly_extracted_dataset_from_archive(server, dtd_archive, tmp_path):
    (tmp_path / "dtd-r1.0.1.tar.gz").write_bytes(dtd_archive)
    (tmp_path / "dtd/images/banded").mkdir(parents=True)
    (tmp_path / "dtd/images/banded/1.jpg").write_bytes(b"1")
    initial_status = index_by_name(check("imagenet", tmp_path))["DTD"]
    assert not initial_status.ok
    assert "partly extracted, with 1 of 3" in initial_status.detail
    assert index_by_name(prepare("imagenet", tmp_path))["DTD"].detail == "3 images"
    assert (DTD_URL, None) not in server.requests


def test_prepare_neither_extracts_nor_deletes_archive_with_wrong_checksum(tmp_path):
    content = create_tar(DTD_FILES)
    (tmp_path / "dtd-r1.0.1.tar.gz").write_bytes(content)
    status = index_by_name(prepare("imagenet", tmp_path))["DTD"]
    assert not status.ok
    assert "fff73e5086ae6bdbea199a49dfb8a4c1" in status.detail
    assert (tmp_path / "dtd-r1.0.1.tar.gz").read_bytes() == content
    assert not (tmp_path / "dtd").exists()


def test_prepare_extracts_imagenet_class_tars(patch_resource, tmp_path):
    class_tars = {f"{name}.tar": create_tar({f"{name}_1.JPEG": name.encode()}, "w") for name in ("n01", "n02")}
    content = create_tar(class_tars, "w")
    patch_resource("imagenet", "ImageNet train", content, image_count=2)
    (tmp_path / "ILSVRC2012_img_train.tar").write_bytes(content)
    assert index_by_name(prepare("imagenet", tmp_path))["ImageNet train"].ok
    assert read_tree(tmp_path / "imagenet/train") == {"n01/n01_1.JPEG": b"n01", "n02/n02_1.JPEG": b"n02"}


def test_prepare_extracts_openood_archive_into_dataset_directory(server, tmp_path):
    (tmp_path / "ninco.zip").write_bytes(create_zip({"glass/1.jpg": b"1"}))
    assert index_by_name(prepare("openood-imagenet", tmp_path))["NINCO"].ok
    assert read_tree(tmp_path / "images_largescale") == {"ninco/glass/1.jpg": b"1"}
    assert server.requests == []


def test_prepare_downloads_paper_lists_before_images(server, patch_resource, real_data_directory, tmp_path):
    commit_url = "https://raw.githubusercontent.com/lulor/ood-class-separation/a36a29d1030179a17f147e4e09343ca6cdc0fcea"
    lists = read_tree(real_data_directory / "paper-splits")
    server.files = {f"{commit_url}/data/txt_lists/{name}": content for name, content in lists.items()}
    archive = create_zip({"painting/circle/painting_072_000230.jpg": b"1"})
    patch_resource("paper", "DomainNet painting", archive)
    server.files["http://csr.bu.edu/ftp/visda/2019/multi-source/groundtruth/painting.zip"] = archive
    statuses = index_by_name(prepare("paper", tmp_path))
    assert read_tree(tmp_path / "splits") == lists
    assert "7,148 of 7,149 listed images" in statuses["DomainNet painting"].detail
