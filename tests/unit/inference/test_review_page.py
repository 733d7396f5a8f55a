import csv
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import StackDataset

import relood
from relood.inference import review_page

SAMPLE_SIZE = 8


@pytest.fixture(scope="module")
def directory(color_dataset, make_tiny_model, tmp_path_factory):
    """A `detector`, its `support` with markup in a class name, and `new` images with an unreadable file."""
    directory = tmp_path_factory.mktemp("review")
    shutil.copytree(color_dataset / "support", directory / "support")
    (directory / "support/bee").rename(directory / "support/<b>ee")
    shutil.copytree(color_dataset / "test", directory / "new")
    (directory / "new/broken.png").touch()
    relood.fit(directory / "support", directory / "detector", make_tiny_model(), accept=0.5)
    return directory


@pytest.fixture(scope="module")
def predictions(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(review_page, "_MAX_REJECTED_SAMPLE", SAMPLE_SIZE)
        page_options = {"html": directory / "page.html", "support": directory / "support"}
        return list(relood.score(directory / "detector", directory / "new", **page_options))


@pytest.fixture(scope="module")
def page(directory, predictions):
    return (directory / "page.html").read_text()


def find_card_names(page):
    return re.findall(r'class="name">(\w+/\d.png)', page)


def test_review_page_starts_with_bounded_sample_of_rejected_images(directory, predictions, page):
    rejected_paths = {prediction.path for prediction in predictions if not prediction.known and not prediction.error}
    assert len(rejected_paths) > SAMPLE_SIZE == page.count('class="marked"')
    assert f"Rejected {len(rejected_paths)} of 30" in page
    assert {str(directory / "new" / name) for name in find_card_names(page)[:SAMPLE_SIZE]} < rejected_paths


@pytest.mark.parametrize("sample_size", [30, 3000], ids=["sampled", "complete"])
def test_csv_has_cluster_of_each_rejected_image(
    feature_detector, make_gaussian_features, tmp_path, monkeypatch, sample_size
):
    monkeypatch.setattr(review_page, "_MAX_REJECTED_SAMPLE", sample_size)
    monkeypatch.setattr(review_page, "_MAX_BUFFERED_BYTES", 1000)
    counts = {"ant": 5, "eel": 25, "dog": 60, "singleton": 1}
    features = np.concatenate([make_gaussian_features([name], count, 1, 0.4)[0] for name, count in counts.items()])

    predictions = relood.score(feature_detector, features, csv=tmp_path / "out.csv", html=tmp_path / "page.html")

    expected = [None] * 5 + [2] * 25 + [1] * 60 + [None]
    assert [prediction.cluster for prediction in predictions] == expected
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row[-1] for row in rows] == ["cluster", *(str(cluster or "") for cluster in expected)]
    assert re.findall(r"Cluster (\d): (\d+)", (tmp_path / "page.html").read_text()) == [("1", "60"), ("2", "25")]


def test_review_page_escapes_class_names(page):
    assert "<b>" not in page and "&lt;b&gt;ee" in page


def test_review_page_lists_unreadable_file_without_full_path(directory, page):
    assert "new/broken.png" in page
    assert str(directory) not in page


def test_review_page_shows_runner_up_class_on_each_card(page):
    assert page.count("runner-up") == len(find_card_names(page)) > SAMPLE_SIZE


def test_review_page_embeds_each_class_example_once(page):
    assert page.count("background-image") == 3


def test_review_page_embeds_class_examples_of_dataset(directory, tmp_path):
    paths = sorted((directory / "support").glob("*/0.png"))
    dataset = StackDataset([Image.open(path) for path in paths], [path.parent.name for path in paths])
    relood.score(directory / "detector", directory / "new", html=tmp_path / "page.html", support=dataset)
    assert (tmp_path / "page.html").read_text().count("background-image: url(data:") == 3


def test_review_page_replaces_previous_page(directory, page, tmp_path, run_cli):
    (tmp_path / "page.html").write_text(page)
    status, _, _ = run_cli("score", directory / "detector", directory / "new/ant", "--html", tmp_path / "page.html")
    assert status == 0 and "of 6 images" in (tmp_path / "page.html").read_text()


def test_review_page_does_not_replace_other_file(directory, run_cli):
    image_path = directory / "support/ant/0.png"
    content = image_path.read_bytes()
    status, _, stderr = run_cli("score", directory / "detector", directory / "new/ant", "--html", image_path)
    assert status == 2 and f"{image_path} exists and is not" in stderr
    assert image_path.read_bytes() == content
