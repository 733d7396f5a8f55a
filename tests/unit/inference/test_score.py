import csv
import shutil

import numpy as np
import pytest

import relood
from relood import UserError


def test_score_reports_unreadable_images_and_continues(detector_file, color_dataset, tmp_path, run_cli):
    directory = shutil.copytree(color_dataset / "test/ant", tmp_path / "images")
    (directory / "2.png").write_text("")
    output = tmp_path / "out.csv"

    status, _, stderr = run_cli("score", detector_file, directory, tmp_path / "missing.jpg", "--csv", output)

    header, *rows = csv.reader(output.read_text().splitlines())
    assert status == 2 and "2.png" in stderr
    assert header == ["path", "score", "known", "class", "p_value", "class_probability"]
    assert [row[3].partition(":")[0] for row in rows] == ["ant", "ant", "unreadable", "ant", "ant", "ant", "unreadable"]
    assert rows[2][:3] == [str(directory / "2.png"), "", "false"]
    assert {len(row) for row in rows} == {len(header)}


def test_score_reads_images_of_list_file(detector_file, color_dataset, tmp_path, run_cli):
    paths = [color_dataset / "test/cat/0.png", color_dataset / "test/ant/1.png"]
    (tmp_path / "images.txt").write_text("".join(f"{path} {path.parent.name}\n" for path in paths))
    assert run_cli("score", detector_file, tmp_path / "images.txt") == run_cli("score", detector_file, *paths)


def test_score_escapes_formulas_in_csv(write_class_images, make_tiny_model, tmp_path, run_cli, monkeypatch):
    write_class_images(tmp_path / "support", ["=SUM(1,2)"])
    relood.fit(tmp_path / "support", tmp_path / "detector", make_tiny_model())
    monkeypatch.chdir(tmp_path / "support")
    _, stdout, _ = run_cli("score", tmp_path / "detector", "=SUM(1,2)")
    row = next(csv.DictReader(stdout.splitlines()))
    assert (row["path"], row["class"]) == ("'=SUM(1,2)/0.png", "'=SUM(1,2)")


def test_score_replaces_previous_csv_with_array_input(feature_detector, make_gaussian_features, tmp_path):
    for image_count in (5, 3):
        relood.score(feature_detector, make_gaussian_features(["ant"], image_count)[0], csv=tmp_path / "out.csv")
        assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + image_count


@pytest.mark.parametrize("accept", [0.5, 0.8, 0.99])
def test_score_applies_requested_acceptance_rate(feature_detector, make_gaussian_features, accept):
    features, _ = make_gaussian_features(feature_detector.classes, 400, seed=1)
    predictions = list(relood.score(feature_detector, features, accept=accept))
    is_known = [prediction.known for prediction in predictions]
    # Both the 600 calibration images and the 1,200 test images are samples.
    standard_error = (accept * (1 - accept) * (1 / 600 + 1 / 1200)) ** 0.5
    assert np.mean(is_known) == pytest.approx(accept, abs=3 * standard_error)
    assert is_known == [prediction.p_value >= 1 - accept for prediction in predictions]


@pytest.mark.parametrize(("third_class", "exceeds_limit"), [("cat", False), ("dog", True)], ids=["known", "unknown"])
def test_score_compares_rejections_with_expected_count(
    feature_detector, make_gaussian_features, tmp_path, run_cli, third_class, exceeds_limit
):
    feature_detector.save(tmp_path / "detector")
    np.save(tmp_path / "new.npy", make_gaussian_features(["ant", "bee", third_class], 100, seed=1)[0])
    _, stdout, stderr = run_cli("score", tmp_path / "detector", tmp_path / "new.npy", "--accept", 0.9)
    assert f"Rejected {stdout.count(',false,')} of 300 images; 30.0 are expected" in stderr
    assert ("more than chance" in stderr) == exceeds_limit
    assert "calibrate" not in stderr  # calibrating on unknown images would accept them


def test_score_writes_top_classes_after_class_probability(detector_file, color_dataset, run_cli):
    path = color_dataset / "test/dog/0.png"
    (prediction,) = relood.score(detector_file, path, top_k=3)
    _, stdout, _ = run_cli("score", detector_file, path, "--top-k", 5)  # more than the three classes
    (row,) = csv.DictReader(stdout.splitlines())
    assert list(row)[5:] == ["class_probability", "class_2", "class_probability_2", "class_3", "class_probability_3"]
    ranked = [(row[f"class{suffix}"], float(row[f"class_probability{suffix}"])) for suffix in ("", "_2", "_3")]
    assert ranked == list(prediction.top_classes)


def test_score_leaves_missing_class_probability_empty(make_gaussian_features, tmp_path):
    features, labels = make_gaussian_features(["ant", "bee"], 10)
    fitted = relood.fit((features, labels), detector="prototype")
    fitted.class_temperature = None
    (prediction,) = relood.score(fitted, features[0], csv=tmp_path / "out.csv")
    assert prediction.class_probability is None and (tmp_path / "out.csv").read_text().endswith(",\n")
    with pytest.raises(UserError, match=r"`top_k`.*`relood fit`"):
        relood.score(fitted, features, top_k=2)


def test_score_rejects_support_without_html(detector_file, color_dataset):
    with pytest.raises(UserError, match=r"`support`.*`html`"):
        relood.score(detector_file, color_dataset / "test", support=color_dataset / "support")
