"""The default model on Office-31: the walkthrough of docs/own-images.md, and the AUROCs of release 0.2.0.

Encoding dominates the run time, and the feature cache is keyed on paths, so all tests read one copy of the images.
"""

import contextlib
import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest

import relood
from relood.cli import main
from relood.features.options import resolve_precision

MANUAL_PAGE = Path(__file__).parents[2] / "docs/own-images.md"
KNOWN_CLASSES = ["bike_helmet", "bottle", "desk_chair", "desk_lamp", "mobile_phone", "printer", "scissors", "stapler"]
ADDED_CLASS = "speaker"
UNKNOWN_CLASSES = [ADDED_CLASS, "trash_can"]


def copy_catalog_images(field_directory, directory):
    """Write the support set `photos`, with one outlier and one wrong label."""
    for name in KNOWN_CLASSES:
        (directory / "photos" / name).mkdir(parents=True)
        for index, path in enumerate(sorted((field_directory / "office/amazon" / name).iterdir())):
            shutil.copyfile(path, directory / "photos" / name / f"{index:02}.jpg")
    shutil.copyfile(min((field_directory / "flowers").rglob("*.jpg")), directory / "photos/bottle/flower.jpg")
    (directory / "photos/desk_chair/00.jpg").rename(directory / "photos/printer/chair.jpg")


def copy_webcam_images(field_directory, directory):
    """Write the test set `webcam`, the calibration set `good`, the new images `today` and the added class `more`."""
    for name in KNOWN_CLASSES + UNKNOWN_CLASSES:
        paths = sorted((field_directory / "office/webcam" / name).iterdir())
        subsets = {f"webcam/{name}": paths[::3]}
        if name in KNOWN_CLASSES:
            subsets["good"] = paths[1::3]
            subsets["today"] = paths[2::12]  # fewer than in the manual, since `score` uses no cache
        else:
            subsets["today"] = paths[1::3] + paths[2::3]
        if name == ADDED_CLASS:
            subsets[f"more/{name}"] = subsets["today"]
        for subdirectory, subset in subsets.items():
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            for path in subset:
                shutil.copyfile(path, directory / subdirectory / f"{name}-{path.name}")


def read_walkthrough_commands():
    section = MANUAL_PAGE.read_text().split("\n## A walk")[1].split("\n## ")[0]
    return [shlex.split(line, comments=True)[1:] for line in re.findall(r"(?m)^relood .*", section)]


@pytest.fixture(scope="module")
def directory(real_data_directory, tmp_path_factory):
    """The working directory after the walkthrough's commands and manual steps."""
    directory = tmp_path_factory.mktemp("walkthrough")
    copy_catalog_images(real_data_directory / "field", directory)
    copy_webcam_images(real_data_directory / "field", directory)
    with contextlib.chdir(directory):
        for command in read_walkthrough_commands():
            assert main(command) == 0, command
            if command[0] == "audit":
                Path("photos/bottle/flower.jpg").unlink()
                Path("photos/printer/chair.jpg").rename("photos/desk_chair/00.jpg")
            if command[0] == "score":
                Path("photos").rename("hidden")  # `fit --from` must not need the original images
        Path("hidden").rename("photos")
    return directory


@pytest.fixture(scope="module")
def model():
    return relood.load_model()


@pytest.fixture(scope="module")
def webcam_results(directory):
    """The result of each of the walkthrough's three detectors on the webcam images."""
    names = ("desk", "desk-2", "desk-3")
    return {name: relood.evaluate(directory / name, test=directory / "webcam").results[0] for name in names}


def test_walkthrough_audit_finds_outlier_and_wrong_label(directory):
    rows = csv.DictReader((directory / "suspects.csv").read_text().splitlines())
    findings = {Path(row["path"]).name: row["finding"] for row in rows}
    assert (findings["flower.jpg"], findings["chair.jpg"]) == ("stray", "mislabelled")


def test_walkthrough_detector_separates_webcam_images(webcam_results):
    assert webcam_results["desk"].auroc > 0.95


def test_walkthrough_calibration_reaches_acceptance_rate(webcam_results):
    assert webcam_results["desk-2"].known_accepted == pytest.approx(0.95, abs=0.06)


def test_walkthrough_review_page_clusters_new_classes(directory):
    assert "Likely new classes" in (directory / "review.html").read_text()


def test_walkthrough_accepts_added_class(directory, webcam_results):
    rate_before = webcam_results["desk-2"].classes[ADDED_CLASS]["accepted"]
    rate_after = webcam_results["desk-3"].classes[ADDED_CLASS]["accepted"]
    assert rate_before < rate_after == 1
    assert relood.load(directory / "desk-3").classes == sorted([*KNOWN_CLASSES, ADDED_CLASS])


# The expected values are those of commit a3c146a, in float32.
@pytest.mark.parametrize(
    ("support_domain", "test_domain", "support_classes", "shots", "expected_auroc"),
    [
        ("catalog", "webcam", KNOWN_CLASSES[:4], None, 0.9352),
        ("catalog", "webcam", KNOWN_CLASSES[4:], None, 0.9873),
        ("catalog", "webcam", KNOWN_CLASSES[4:], 1, 0.7176),
        ("webcam", "catalog", KNOWN_CLASSES[:4], 1, 0.9313),
        ("webcam", "catalog", KNOWN_CLASSES[4:], None, 0.8742),
    ],
    ids=["catalog-first-classes", "catalog-last-classes", "catalog-one-shot", "webcam-one-shot", "webcam-last-classes"],
)
def test_default_model_keeps_released_auroc(
    directory, model, support_domain, test_domain, support_classes, shots, expected_auroc
):
    class_files = {
        "catalog": {name: sorted((directory / "photos" / name).iterdir())[1:10] for name in KNOWN_CLASSES},
        "webcam": {path.name: sorted(path.iterdir()) for path in (directory / "webcam").iterdir()},
    }
    support = {path: name for name in support_classes for path in class_files[support_domain][name][:shots]}
    test = {path: name for name, paths in class_files[test_domain].items() for path in paths}

    results = relood.evaluate(
        model, support=(list(support), list(support.values())), test=(list(test), list(test.values()))
    )

    # A tolerance of 0.002 allows for a swapped pair of scores. The precision is bfloat16 on CPUs that support it.
    tolerance = 0.002 if resolve_precision(model, "auto") == "float32" else 0.01
    assert results.results[0].auroc == pytest.approx(expected_auroc, abs=tolerance)
