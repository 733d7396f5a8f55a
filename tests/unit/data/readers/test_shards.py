"""Classes, order and splits of packed sources, against the same files in directories."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relood.data.sources import load_image_list
from relood.errors import UserError
from relood.fingerprints import compute_dataset_fingerprint
from tests.helpers.packed_data import encode_tar, list_contents, pack_directory, write_parquet, write_tar

COMPONENTS = st.text("ab-_ 012é", min_size=1, max_size=3)
FILE_NAMES = st.lists(COMPONENTS, min_size=1, max_size=2).map(lambda parts: "/".join(parts) + ".jpg")


def create_webdataset(prefix, labels):
    members = {}
    for index, label in enumerate(labels):
        members |= {f"{prefix}{index}.jpg": f"{prefix}{index}".encode(), f"{prefix}{index}.cls": b"%d\n" % label}
    return members


@pytest.mark.parametrize("layout", ["directories", "nested", "class-tars", "webdataset", "parquet"])
def test_load_shards_matches_class_directories(color_dataset, tmp_path, layout):
    expected = load_image_list(color_dataset / "test")
    samples = load_image_list(pack_directory(color_dataset / "test", tmp_path, layout))
    assert list_contents(samples) == list_contents(expected)
    assert compute_dataset_fingerprint(samples) == compute_dataset_fingerprint(expected)


@settings(max_examples=20)
@given(st.dictionaries(COMPONENTS, st.sets(FILE_NAMES, min_size=1, max_size=5), min_size=2, max_size=3), st.randoms())
def test_load_shards_orders_members_as_directory_walk(tmp_path_factory, classes, random):
    root = tmp_path_factory.mktemp("order")
    names = sorted(f"{name}/{file}" for name, files in classes.items() for file in files)
    random.shuffle(names)
    for name in names:
        (root / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "tree" / name).write_bytes(name.encode())
    for index in range(2):
        write_tar(root / f"shards/{index:03d}.tar", {name: name.encode() for name in names[index::2]})
    expected = load_image_list(root / "tree", labels="all_or_none")
    samples = load_image_list(root / "shards", labels="all_or_none")
    assert (list_contents(samples), samples.classes) == (list_contents(expected), expected.classes)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"k.cls": b"07\n"}, "07"),
        ({"k.cls": b"sea lion"}, "sea lion"),
        ({"k.json": b'{"label": 3, "width": 9}'}, "3"),
        ({"k.json": b'{"label": 3, "class_name": "cat"}', "k.cls": b"3"}, "cat"),
        ({"k.cls": b"4", "k.json": b'{"width": 9}', "k.mask.png": b"mask"}, "4"),
    ],
)
def test_load_shards_reads_webdataset_label(tmp_path, metadata, expected):
    shard = write_tar(tmp_path / "s.tar", metadata | {"k.jpg": b"image"})
    assert list_contents(load_image_list(shard)) == [(expected, b"image")]


@pytest.mark.parametrize(
    ("shards", "member"),
    [
        ({"a-0.tar": create_webdataset("a", [0]), "a-1.tar": {"b.jpg": b""}}, "a-1.tar#b.jpg"),
        ({"a-0.tar": create_webdataset("a", [-1, -1])}, "a-0.tar#a0.jpg"),
        ({"shard-000.tar": {"a.jpg": b""}, "shard-001.tar": {"b.jpg": b""}}, "shard-000.tar#a.jpg"),
        ({"x.tar": {"a.jpg": b"", "a.txt": b"caption"}, "y.tar": {"b.jpg": b"", "b.txt": b""}}, "x.tar#a.jpg"),
        ({"x.tar": {"cat/1.jpg": b"", "dog/1.jpg": b"", "loose.jpg": b""}}, "x.tar#loose.jpg"),
    ],
)
def test_load_shards_names_member_without_label(tmp_path, shards, member):
    for name, members in shards.items():
        write_tar(tmp_path / name, members)
    with pytest.raises(UserError, match=f"{member} has no label; add KEY.cls"):
        load_image_list(tmp_path)
    assert f"{tmp_path}/{member}" in load_image_list(tmp_path, labels="optional").paths


@pytest.fixture
def split_repository(tmp_path):
    """A WebDataset repository with a training and a validation shard."""
    write_tar(tmp_path / "imagenet1k-train-0000.tar", create_webdataset("t", [1, 0]))
    write_tar(tmp_path / "imagenet1k-validation-00.tar", create_webdataset("v", [0]))
    (tmp_path / "_info.json").write_text(json.dumps({"splits": {}}))
    return tmp_path


def test_load_shards_selects_training_split_by_default(split_repository, caplog):
    for _ in ("indexed", "cached"):
        caplog.clear()
        assert list_contents(load_image_list(split_repository)) == [("0", b"t1"), ("1", b"t0")]
        assert caplog.messages == [
            f"{split_repository} contains a dataset's splits (train, val), so only train is read."
        ]


def test_load_shards_applies_split_selector(split_repository):
    assert list_contents(load_image_list(f"{split_repository}#validation")) == [("0", b"v0")]
    assert list_contents(load_image_list(f"{split_repository.name}#val", split_repository.parent)) == [("0", b"v0")]


def test_load_shards_reads_all_splits_with_optional_labels(split_repository, caplog):
    assert len(load_image_list(split_repository, labels="optional")) == 3
    assert "all are read" in caplog.text


def test_load_shards_rejects_missing_split(split_repository):
    with pytest.raises(UserError, match=r"no test split; .*#val"):
        load_image_list(split_repository, split="test")


def test_load_shards_rejects_unknown_selector(split_repository):
    with pytest.raises(UserError, match="no split named 'extra'"):
        load_image_list(f"{split_repository}#extra")


def test_load_shards_reads_original_imagenet_download(tmp_path):
    write_tar(tmp_path / "ILSVRC2012_img_train.tar", {"n02.tar": {"b.JPEG": b"b"}, "n01.tar": {"a.JPEG": b"a"}})
    write_tar(tmp_path / "ILSVRC2012_img_val.tar", {"ILSVRC2012_val_1.JPEG": b"v"})
    (tmp_path / "ILSVRC2012_devkit_t12.tar.gz").write_bytes(gzip.compress(b"devkit"))
    samples = load_image_list(tmp_path)
    assert list_contents(samples) == [("n01", b"a"), ("n02", b"b")]
    assert samples.paths[0] == f"{tmp_path}/ILSVRC2012_img_train.tar#n01.tar/a.JPEG"
    with pytest.raises(UserError, match=r"img_val\.tar#ILSVRC2012_val_1\.JPEG has no label"):
        load_image_list(tmp_path, split="val")


def test_load_shards_selects_split_inside_tar(tmp_path):
    names = [f"data/{split}/{name}/1.jpg" for split in ("train", "val") for name in "ab"]
    shard = write_tar(tmp_path / "train_val.tar", {name: name.encode() for name in names})
    assert list_contents(load_image_list(shard)) == [("a", b"data/train/a/1.jpg"), ("b", b"data/train/b/1.jpg")]
    assert list_contents(load_image_list(f"{shard}#val")) == [("a", b"data/val/a/1.jpg"), ("b", b"data/val/b/1.jpg")]
    only_val = write_tar(tmp_path / "val.tar", dict.fromkeys(names[2:], b""))
    assert load_image_list(only_val, split="test").classes == ("a", "b")


@pytest.mark.parametrize("directory", ["", "images/"])
def test_load_shards_accepts_class_tar_named_like_split(tmp_path, directory):
    for name in ("bus", "train"):
        write_tar(tmp_path / f"{name}.tar", {f"{directory}1.jpg": name.encode()})
    assert list_contents(load_image_list(tmp_path)) == [("bus", b"bus"), ("train", b"train")]


def test_load_shards_ignores_archives_beside_class_directories(write_class_images, tmp_path):
    write_tar(write_class_images(tmp_path, ["a", "b"], count=1) / "a.tar", {"other.jpg": b""})
    assert list(load_image_list(tmp_path).paths) == [f"{tmp_path}/a/0.png", f"{tmp_path}/b/0.png"]


def test_load_shards_rejects_one_compressed_shard_among_others(tmp_path):
    write_tar(tmp_path / "s-00.tar", create_webdataset("a", [0]))
    (tmp_path / "s-01.tar.gz").write_bytes(gzip.compress(encode_tar(create_webdataset("b", [1]))))
    with pytest.raises(UserError, match=r"s-01\.tar\.gz is compressed"):
        load_image_list(tmp_path)


def test_load_shards_rejects_several_configurations(tmp_path):
    for name in ("cropped", "full"):
        write_parquet(tmp_path / name / "train-0.parquet", [("1.png", b"x", 0)])
    with pytest.raises(UserError, match=r"2 directories.*specify one, such as .*cropped"):
        load_image_list(tmp_path)


def test_load_shards_warns_of_missing_shards(tmp_path, caplog):
    write_tar(tmp_path / "train-00001-of-00003.tar", create_webdataset("a", [0]))
    load_image_list(tmp_path)
    assert "only 1 of the 3 shards" in caplog.text
