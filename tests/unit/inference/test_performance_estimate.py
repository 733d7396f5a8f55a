from relood.inference.performance_estimate import ClassConfusion, PerformanceEstimate


def test_describe_lists_five_confused_pairs():
    confusions = [ClassConfusion(("a", name), 0.25) for name in "bcdefgh"]
    estimate, accuracy, pairs = PerformanceEstimate(0.9, 0.4, 0.75, confusions, {}).describe(0.95)
    assert "0.90" in estimate and "40%" in estimate
    assert "75.0%" in accuracy
    assert pairs.endswith("a and e (25%); a and f (25%); 2 more.")


def test_describe_lists_classes_under_85_percent_lowest_first():
    rates = {"ant": 0.84, "bee": 0.86, "cat": 0.3}
    (line,) = PerformanceEstimate(None, None, None, [], rates).describe(0.95)
    assert "under 85%: cat (30%), ant (84%);" in line
