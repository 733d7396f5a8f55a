from collections import Counter
from pathlib import Path

import pytest

import relood
from relood.data.suite import read_suite
from tests.helpers.file_trees import touch_files

CLASSES = ["a", "b, c", "d", "e"]


@pytest.fixture(scope="module")
def domain_tree(tmp_path_factory):
    """Two domains with four images of each class, and a class that only one domain has."""
    root = tmp_path_factory.mktemp("tree")
    for domain, classes in {"photo": [*CLASSES, "only here"], "sketch": CLASSES}.items():
        touch_files(root / domain, *(f"{name}/{index}.png" for name in classes for index in range(4)))
    return root


@pytest.fixture(scope="module")
def suite(domain_tree, tmp_path_factory):
    return read_suite(relood.make_suite(domain_tree, tmp_path_factory.mktemp("suite")))


def test_make_suite_creates_task_for_each_domain_pair_and_rotation(suite):
    assert Counter(task.group for task in suite.tasks) == {"intra": 8, "cross": 8}


def test_make_suite_makes_each_class_known_equally_often(suite):
    known_classes = [name for task in suite.tasks[:4] for name in task.support.samples.classes]
    assert Counter(known_classes) == dict.fromkeys(CLASSES, 2)


def test_make_suite_lists_all_images_of_shared_classes(suite):
    assert len(suite.image_paths) == 32
    assert all(Path(path).is_file() for path in suite.image_paths)


def test_make_suite_keeps_support_and_test_disjoint(suite):
    assert all(set(task.support.indices).isdisjoint(task.test_indices) for task in suite.tasks)


def test_make_suite_split_depends_only_on_seed(domain_tree, tmp_path):
    def generate_test_list(name, **options):
        relood.make_suite(domain_tree, tmp_path / name, **options)
        return (tmp_path / name / "lists/photo_test.csv").read_text()

    assert generate_test_list("default") == generate_test_list("0", seed=0) != generate_test_list("1", seed=1)


@pytest.mark.parametrize(("parameter", "value"), [("known", 4), ("rotations", 0)])
def test_make_suite_rejects_out_of_range_argument(domain_tree, tmp_path, parameter, value):
    with pytest.raises(relood.UserError, match=f"`{parameter}` .* got {value}"):
        relood.make_suite(domain_tree, tmp_path, **{parameter: value})


def test_make_suite_removes_only_unmodified_previous_lists(domain_tree, tmp_path):
    relood.make_suite(domain_tree / "sketch", tmp_path, rotations=4)
    (tmp_path / "lists/sketch_3_support.csv").write_text("edited")
    relood.make_suite(domain_tree / "sketch", tmp_path, rotations=1, seed=1)
    names = sorted(file.name for file in (tmp_path / "lists").iterdir())
    assert names == ["sketch_0_support.csv", "sketch_3_support.csv", "sketch_test.csv"]


def test_make_suite_rejects_edited_suite_file(domain_tree, tmp_path):
    suite_file = relood.make_suite(domain_tree / "sketch", tmp_path)
    suite_file.write_text(suite_file.read_text() + "view: crop\n")
    with pytest.raises(relood.UserError, match=r"suite\.yaml exists"):
        relood.make_suite(domain_tree / "sketch", tmp_path)
