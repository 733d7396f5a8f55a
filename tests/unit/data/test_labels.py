import numpy as np
import pytest

from relood.data.labels import find_missing_labels, find_unknown_labels, normalize_number, use_legacy_labels
from relood.data.sources import load_image_list, wrap_source
from relood.data.suite import build_single_task_suite
from relood.errors import UserError
from tests.helpers.file_trees import touch_files
from tests.helpers.packed_data import write_parquet, write_tar


@pytest.fixture(params=["directory", "list", "tar", "parquet", "npz", "arrays", "paths"])
def create_source(request, tmp_path):
    """A function that returns a source of each type with one image for each label."""

    def create(labels, name="set"):
        path = tmp_path / name
        files = {f"{index}.jpg": label for index, label in enumerate(labels)}
        match request.param:
            case "directory":
                touch_files(path, *(f"{label}/{file}" for file, label in files.items()))
                return path
            case "list":
                path.write_text("".join(f"{file},{label}\n" for file, label in files.items()))
                return path
            case "tar":
                members = {file.replace("jpg", "cls"): str(label).encode() for file, label in files.items()}
                return write_tar(path.with_suffix(".tar"), members | dict.fromkeys(files, b""))
            case "parquet":
                return write_parquet(path.with_suffix(".parquet"), [(file, b"", files[file]) for file in files])
            case "npz":
                np.savez(path, features=np.eye(len(labels)), labels=labels)
                return path.with_suffix(".npz")
            case "arrays":
                return {"features": np.eye(len(labels)), "labels": labels}
        return tuple(files), tuple(labels)

    return create


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", "no_label"], "'no_label' for 1 "),
        ([0, 1, -1, -1], "'-1' for 2 "),
        ([-1, 1], "-1 and 1"),
        ([0.0, float("nan")], "no label|'nan'"),
        (["train", "test"], "splits"),
    ],
)
def test_load_image_list_rejects_placeholder_label(create_source, labels, message):
    with pytest.raises(UserError, match=message):
        load_image_list(create_source(labels))


def test_load_image_list_keeps_leading_zeros(create_source):
    assert load_image_list(create_source(["004410", "000731"])).classes == ("000731", "004410")


def test_negative_label_in_test_set_is_unknown(create_source):
    suite = build_single_task_suite(
        *map(wrap_source, (create_source([0, 1], "a"), create_source([1, -1, -1], "b"))), None
    )
    assert suite.tasks[0].is_known.tolist() == [True, False, False]


def test_missing_label_in_test_set_is_rejected(create_source):
    with pytest.raises(UserError, match="'unlabeled'"):
        load_image_list(create_source(["cat", "unlabeled"]), split="test")


@pytest.mark.parametrize("label", [None, float("nan"), "", " "])
def test_load_image_list_rejects_missing_value_among_strings(label):
    for images in (np.eye(2), ["a.jpg", "b.jpg"]):
        with pytest.raises(UserError, match=r"no label|'nan'"):
            load_image_list((images, ["cat", label]))


def test_use_legacy_labels_reads_list_as_earlier_releases(tmp_path):
    (tmp_path / "list.csv").write_text("path,label,split\na.jpg,007,train\nb.jpg,7,train\nc.jpg,-1,test\n")
    with use_legacy_labels():
        samples = load_image_list(tmp_path / "list.csv")
    assert (samples.classes, samples.labels.tolist()) == (("7", "-1"), [0, 0, 1])


def test_find_missing_labels_matches_placeholders():
    names = ["", "NaN", "None", "NULL", "<NA>", "#N/A", "?", "-", "\\N", "No Label", "_unlabelled", "not-annotated"]
    assert find_missing_labels(names) == names


def test_placeholders_exclude_similar_class_names():
    names = ["Na", "naan", "nano", "missing screw", "no defect", "unknown soldier", "other", "0", "+", "-", "犬"]
    assert find_missing_labels(names) == find_unknown_labels(names) == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["0", "-2"], ["-2"]), (["-20", "-10", "0"], []), (["-100", "-1.0", "Unknown"], ["-100", "-1.0", "Unknown"])],
)
def test_find_unknown_labels_distinguishes_sentinels_from_scale(names, expected):
    assert find_unknown_labels(names) == expected


def test_normalize_number_keeps_all_digits():
    assert normalize_number("0" + "123456789" * 5) == "123456789" * 5
