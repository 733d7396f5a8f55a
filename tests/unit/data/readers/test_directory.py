import pytest

from relood.data.sources import load_image_list
from relood.data.suite import build_suite
from relood.errors import UserError
from tests.helpers.file_trees import list_relative_images, touch_files


def create_directories_with_image(root, directories):
    touch_files(root, *(f"{directory}/0.png" for directory in directories))
    return root


@pytest.mark.parametrize(
    ("train", "test", "other"),
    [
        ("train", "test", "valid/a"),
        ("Training", "Testing", "Validation"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred"),
        ("TrainSet", "TestSet", "extra"),
        ("archive/train2017", "archive/test2017", "archive/val2017"),
    ],
)
def test_directory_reader_selects_split_of_dataset_root(tmp_path, caplog, train, test, other):
    create_directories_with_image(tmp_path, [f"{train}/a", f"{train}/b", f"{test}/a", f"{test}/c", other])
    (task,) = build_suite({"tasks": [{"support": tmp_path, "test": tmp_path}]}, None).tasks
    assert list_relative_images(task.support.samples, tmp_path) == [(f"{train}/{name}/0.png", name) for name in "ab"]
    assert list_relative_images(task.known.samples, tmp_path) == [(f"{test}/a/0.png", "a")]
    assert "splits" in caplog.text
    assert len(load_image_list(tmp_path, labels="optional")) == 5


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train", "val"], r"splits \(train, val\)"),
        (["val/a", "val/b", "test/a", "test/b"], r"splits \(test, val\)"),
        (["zip/a", "zip/b"], "specify .*/zip if"),
    ],
)
def test_directory_reader_rejects_ambiguous_class_level(tmp_path, directories, message):
    with pytest.raises(UserError, match=message):
        load_image_list(create_directories_with_image(tmp_path, directories))


@pytest.mark.parametrize("names", [["bus", "train"], ["bullet_train", "cat", "dog", "eel", "test_tube"], ["train"]])
def test_directory_reader_accepts_class_named_like_split(tmp_path, names):
    assert load_image_list(create_directories_with_image(tmp_path, names)).classes == tuple(names)


def test_directory_reader_counts_skipped_files(tmp_path, caplog):
    touch_files(tmp_path, "a/0.png", "a/1.png", "b/0.png", "b/1.png")
    touch_files(tmp_path, "a/raw.dng", "a/no-extension", "notes.txt", "a/.hidden")
    assert len(load_image_list(tmp_path)) == 4
    assert "Skipped 3 of the 7 files" in caplog.text


def test_directory_reader_ignores_hidden_and_other_files(tmp_path):
    images = ["a/1.JPG", "a/deep/2.png", "b/3.tiff"]
    touch_files(tmp_path, *images)
    touch_files(tmp_path, "a/._1.JPG", "a/.directory", "b/notes.txt", ".ipynb_checkpoints/4.png", "__MACOSX/5.png")
    assert list_relative_images(load_image_list(tmp_path), tmp_path) == [(image, image[0]) for image in images]


def test_directory_reader_follows_links_except_cycles(tmp_path):
    root = tmp_path / "images"
    touch_files(tmp_path, "images/a/1.jpg", "images/b/2.jpg", "elsewhere/3.gif")
    for link, target in {"c": tmp_path / "elsewhere", "a/up": root, "b/self": root / "b/self", "loop": root}.items():
        (root / link).symlink_to(target)
    assert list_relative_images(load_image_list(root), root) == [("a/1.jpg", "a"), ("b/2.jpg", "b"), ("c/3.gif", "c")]


def test_list_class_directories_keeps_link_to_itself_as_unreadable_image(tmp_path):
    touch_files(tmp_path, "a/1.jpg")
    (tmp_path / "a/loop.jpg").symlink_to("loop.jpg")
    assert list_relative_images(load_image_list(tmp_path), tmp_path) == [("a/1.jpg", "a"), ("a/loop.jpg", "a")]
