import re

import pytest
from PIL import Image

from relood.data.samples import ImageList
from relood.data_quality.audit_page import write_audit_page
from relood.data_quality.issues import IssueRecord, IssueReport, IssueType
from relood.rendering import create_thumbnail_uri


def render_page(directory, class_names, report):
    """Render the page for images named `image 0`, `image 1`, …, which do not exist."""
    images = ImageList.from_class_names([f"image {index}" for index in range(len(class_names))], class_names)
    write_audit_page(directory / "audit.html", images, report)
    return (directory / "audit.html").read_text()


@pytest.fixture(scope="module")
def large_page(tmp_path_factory):
    """The page for 29,000 issues of all types in 1,000 classes."""
    issue_types = list(IssueType)
    issues = [IssueRecord(index, issue_types[index % 3], 1, index - 1000 + index % 2) for index in range(1000, 30_000)]
    report = IssueReport(issues, representative_indices=[[label] for label in range(1000)])
    return render_page(tmp_path_factory.mktemp("page"), [str(index % 1000) for index in range(30_000)], report)


def test_audit_page_limits_number_of_images(large_page):
    # A section has at most 60 cards, of 3 images for outliers and label errors, and 6 for near-duplicates.
    assert 0 < large_page.count("<figure") <= 60 * (3 + 3 + 6 + 6)


def test_audit_page_names_unreadable_images_without_thumbnails(large_page):
    assert "image 1002" in large_page
    assert "<img" not in large_page


def test_audit_page_counts_issues_by_class_in_descending_order(tmp_path):
    issues = [
        IssueRecord(0, IssueType.OUTLIER, None, None),
        IssueRecord(2, IssueType.LABEL_ERROR, 0, None),
        IssueRecord(4, IssueType.NEAR_DUPLICATE, None, 3),
    ]
    page = render_page(tmp_path, ["ant", "ant", "bee", "bee", "bee"], IssueReport(issues, [[1], [3]]))
    assert re.findall("<th>(.*?)</th>", page) == ["class", "images", "stray", "mislabelled", "near-copy"]
    assert re.findall("<td>(.*?)</td>", page) == ["bee", "3", "0", "1", "1", "ant", "2", "1", "0", "0"]


def test_audit_page_names_numeric_classes_by_label(tmp_path):
    issues = [IssueRecord(0, IssueType.LABEL_ERROR, 1, None)]
    page = render_page(tmp_path, ["3", "3", "7", "7"], IssueReport(issues, [[1], [2]]))
    assert "<h3>3 → 7?</h3>" in page


def test_audit_page_shows_every_class_of_large_duplicate_set(tmp_path):
    issues = [IssueRecord(index, IssueType.NEAR_DUPLICATE, None, 0) for index in range(1, 10)]
    page = render_page(tmp_path, ["ant"] * 9 + ["bee"], IssueReport(issues, [[0], [9]]))
    assert re.findall(r"image (\d)", page) == ["0", "9", "1", "2", "3", "4"]


def test_thumbnail_is_small_and_omits_metadata(tmp_path):
    Image.new("RGB", (2000, 1000), "red").save(tmp_path / "large.jpg", comment="private" * 1000)
    assert len(create_thumbnail_uri(str(tmp_path / "large.jpg"))) < 1000


def test_thumbnail_is_none_for_unreadable_path(tmp_path):
    assert create_thumbnail_uri(str(tmp_path)) is None
