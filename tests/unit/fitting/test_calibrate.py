import numpy as np
import pytest
import torch

import relood
from relood import UserError
from relood.cli import main
from relood.inference import feature_bank
from tests.helpers.predictions import compute_acceptance_rate

CLASSES = ["ant", "bee", "cat"]


@pytest.fixture(scope="module")
def support(make_gaussian_features):
    return make_gaussian_features(CLASSES, 200)


@pytest.fixture(scope="module")
def fitted(support):
    return relood.fit(support)


@pytest.fixture(scope="module")
def make_shifted_features(make_gaussian_features):
    """Creates features with twice the support set's noise."""
    return lambda classes, count, seed: make_gaussian_features(classes, count, seed, noise_std=1.4)[0]


@pytest.fixture(scope="module")
def calibrated(fitted, make_shifted_features, tmp_path_factory):
    """The result of the `calibrate` command on shifted features."""
    directory = tmp_path_factory.mktemp("calibrated")
    fitted.save(directory / "detector")
    np.save(directory / "known.npy", make_shifted_features(CLASSES, 70, seed=1))
    arguments = [directory / "detector", "--known", directory / "known.npy", "--out", directory / "calibrated"]
    assert main(["calibrate", *map(str, arguments)]) == 0
    return relood.load(directory / "calibrated")


def test_calibrate_restores_acceptance_rate_after_domain_shift(fitted, calibrated, make_shifted_features):
    features = make_shifted_features(CLASSES, 300, seed=2)
    assert compute_acceptance_rate(fitted, features) < 0.7
    assert compute_acceptance_rate(calibrated, features) == pytest.approx(0.95, abs=0.03)
    assert compute_acceptance_rate(calibrated.accepting(0.7), features) == pytest.approx(0.7, abs=0.06)


def test_calibrate_records_previous_acceptance_rate(fitted, calibrated, make_shifted_features):
    expected = compute_acceptance_rate(fitted, make_shifted_features(CLASSES, 70, seed=1))
    assert calibrated.metadata["accepted_before"] == pytest.approx(expected)


def test_fit_from_keeps_calibration(calibrated, make_gaussian_features, make_shifted_features):
    extended = relood.fit(make_gaussian_features(["dog"], 200), from_=calibrated)
    features = make_shifted_features([*CLASSES, "dog"], 200, seed=3)
    assert compute_acceptance_rate(extended, features) == pytest.approx(0.95, abs=0.04)


def test_calibrate_ignores_duplicates_and_support_images(fitted, support, make_gaussian_features):
    known, _ = make_gaussian_features(CLASSES, 20, seed=1)
    support_features, _ = support
    expected = relood.calibrate(fitted, known)
    actual = relood.calibrate(fitted, np.concatenate([known, known[:5], known[:9] + 1e-3, support_features]))
    assert actual.metadata["calibration_images"] == 60
    assert float(actual.threshold) == pytest.approx(float(expected.threshold), abs=0.02)


def test_calibrate_rejects_only_support_images(fitted, support):
    support_features, _ = support
    with pytest.raises(UserError, match=r"`known`.* support set, got 0"):
        relood.calibrate(fitted, support_features)


def test_calibrate_recognizes_support_images_in_lower_precision(fitted, support):
    rounded_features = torch.from_numpy(support[0]).bfloat16().float().numpy()
    with pytest.raises(UserError, match=r"`known`.* support set, got 0"):
        relood.calibrate(fitted, rounded_features)


def test_calibrate_recognizes_support_images_that_are_not_stored(support, monkeypatch, tmp_path):
    monkeypatch.setattr(feature_bank, "MAX_STORED_IMAGES", 100)
    relood.fit(support, tmp_path / "detector", detector="prototype")
    assert len(relood.load(tmp_path / "detector").feature_bank.labels) == 99
    with pytest.raises(UserError, match=r"`known`.* support set, got 0"):
        relood.calibrate(tmp_path / "detector", support[0])


def test_calibrate_skips_support_outliers(make_gaussian_features):
    features, labels = make_gaussian_features(CLASSES, 20)
    features = np.concatenate([features, make_gaussian_features(["wasp"], 2)[0]])
    fitted = relood.fit((features, [*labels, "ant", "bee"]), detector="prototype-cosine")
    assert len(fitted.strays) == 2
    with pytest.raises(UserError, match=r"`known`.* support set, got 0"):
        relood.calibrate(fitted, features)


def test_calibrate_skips_images_labeled_as_unknown(fitted, make_gaussian_features):
    features, labels = make_gaussian_features(CLASSES, 20, seed=1)
    calibrated = relood.calibrate(fitted, {"features": features, "labels": np.where(labels == "cat", "-1", labels)})
    assert calibrated.metadata["calibration_images"] + len(calibrated.strays) == 40


def test_calibrate_sets_aside_and_names_unknown_images(fitted, make_gaussian_features, caplog):
    known, _ = make_gaussian_features(CLASSES, 30, seed=1)
    unknown, _ = make_gaussian_features(["dog", "eel", "fox", "gnu", "hen"], 2)

    calibrated = relood.calibrate(fitted, np.concatenate([known, unknown]))

    indices = {int(path.rpartition("#")[2]) for path in calibrated.strays}
    assert indices >= set(range(90, 100)) and len(indices) <= 13
    assert all(path in caplog.text for path in calibrated.strays)
    assert compute_acceptance_rate(calibrated, make_gaussian_features(["dog", "eel"], 100, seed=2)[0]) == 0
    assert compute_acceptance_rate(calibrated, make_gaussian_features(CLASSES, 100, seed=2)[0]) >= 0.9


@pytest.fixture(scope="module")
def make_uneven_features(make_gaussian_features):
    """Creates one class at a time. The ants are much more alike than the others, so they score higher."""
    return lambda name, count, seed: make_gaussian_features([name], count, seed, 0.5 if name == "ant" else 0.9)[0]


@pytest.fixture(scope="module")
def uneven_detector(make_uneven_features):
    features = np.concatenate([make_uneven_features(name, 60, seed=0) for name in CLASSES])
    return relood.fit((features, np.repeat(CLASSES, 60)), detector="whitened")


@pytest.fixture(scope="module")
def ant_calibrated(uneven_detector, make_uneven_features):
    return relood.calibrate(uneven_detector, make_uneven_features("ant", 100, seed=1))


def test_calibrate_on_one_class_keeps_threshold_of_others(uneven_detector, ant_calibrated, make_uneven_features):
    bees = make_uneven_features("bee", 300, seed=2)
    assert ant_calibrated.threshold > uneven_detector.threshold
    assert compute_acceptance_rate(ant_calibrated, bees) == compute_acceptance_rate(uneven_detector, bees) > 0.85
    ants = make_uneven_features("ant", 300, seed=2)
    assert compute_acceptance_rate(ant_calibrated, ants) == pytest.approx(0.95, abs=0.04)


def test_calibrate_on_one_class_lowers_others_after_domain_shift(fitted, make_shifted_features):
    calibrated = relood.calibrate(fitted, make_shifted_features(["ant"], 100, seed=1))
    assert compute_acceptance_rate(calibrated, make_shifted_features(["bee", "cat"], 200, seed=2)) >= 0.85


def test_fit_from_accepts_new_class_of_three_images(ant_calibrated, make_uneven_features):
    """The rate depends much on the three images, so it is a mean over six draws of them."""
    dogs, eels = (make_uneven_features(name, 300, seed=2) for name in ("dog", "eel"))
    supports = [(make_uneven_features("dog", 3, seed), ["dog"] * 3) for seed in range(0, 60, 10)]
    detectors = [relood.fit(support, from_=ant_calibrated) for support in supports]
    assert np.mean([compute_acceptance_rate(detector, dogs) for detector in detectors]) >= 0.7
    assert max(compute_acceptance_rate(detector, eels) for detector in detectors) <= 0.1


@pytest.mark.parametrize("spec", ["knn", "whitened"])
def test_fit_from_keeps_acceptance_rate_if_calibration_images_join_support(make_gaussian_features, spec):
    added = make_gaussian_features(CLASSES, 30, seed=1)
    calibrated = relood.calibrate(relood.fit(make_gaussian_features(CLASSES, 10), detector=spec), added[0])
    extended = relood.fit(added, from_=calibrated)
    test_features, _ = make_gaussian_features(CLASSES, 300, seed=2)
    assert compute_acceptance_rate(extended, test_features) == pytest.approx(0.95, abs=0.04)


@pytest.fixture(scope="module")
def unknown_features(make_shifted_features):
    """Images whose scores overlap with those of known images."""
    return make_shifted_features(CLASSES, 33, seed=4)


def test_calibrate_accepts_conformal_rank_of_unknown_images(fitted, unknown_features, tmp_path):
    relood.calibrate(fitted, unknown=unknown_features, max_false_accept=0.05, out=tmp_path / "detector")
    limited = relood.load(tmp_path / "detector")
    # The threshold lies just above the fifth highest of 99 scores, which a new one exceeds with probability 5 / 100.
    assert sum(prediction.known for prediction in limited.score(unknown_features)) == 4
    assert (limited.metadata["max_false_accept"], limited.metadata["unknown_images"]) == (0.05, 99)


def test_calibrate_with_unknown_images_reports_acceptance_of_known_ones(fitted, make_gaussian_features):
    unknown, _ = make_gaussian_features(CLASSES, 100, seed=4, noise_std=0.8)
    limited = relood.calibrate(fitted, unknown=unknown, max_false_accept=0.3)
    actual = compute_acceptance_rate(limited, make_gaussian_features(CLASSES, 300, seed=5)[0])
    assert actual < 0.9 and limited.metadata["expected_acceptance"] == pytest.approx(actual, abs=0.06)


def test_calibrate_uses_stricter_of_both_rates(fitted, unknown_features):
    limited = relood.calibrate(fitted, accept=0.5, unknown=unknown_features, max_false_accept=0.5)
    assert limited.threshold == fitted.accepting(0.5).threshold


def test_calibrate_command_prints_required_unknown_count(fitted, unknown_features, run_cli, tmp_path):
    fitted.save(tmp_path / "detector")
    np.save(tmp_path / "bad.npy", unknown_features)
    arguments = ["calibrate", tmp_path / "detector", "--unknown", tmp_path / "bad.npy", "--out", tmp_path / "out"]
    status, stdout, _ = run_cli(*arguments, "--max-false-accept", 0.05)
    assert status == 0 and "needs 19" in stdout
    status, _, stderr = run_cli(*arguments, "--max-false-accept", 0.001)
    assert status == 2 and "--max-false-accept 0.001 needs at least 999" in stderr


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "`known`.*`unknown`"),
        ({"unknown": "bad"}, "`unknown` and `max_false_accept`"),
        ({"known": "good", "max_false_accept": 0.1}, "`unknown` and `max_false_accept`"),
        ({"unknown": "bad", "max_false_accept": 5}, "`max_false_accept`.* got 5"),
    ],
)
def test_calibrate_rejects_invalid_arguments(fitted, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        relood.calibrate(fitted, **options)
