import time

import pytest

from relood.data.datasets import TrainingBatchDataset
from relood.training import PairModule
from relood.training.callbacks.data_wait import compute_data_wait_fraction
from tests.helpers.training import NO_VALIDATION, read_metric_by_step

ROWS = [
    {"step": 0},
    {"seconds": 50},
    {"seconds": 51, "data_wait_fraction": 1},
    {"seconds": 54, "data_wait_fraction": 0},
]


class FakeClock:
    """A `time.perf_counter` that advances only in the calls of delayed functions."""

    def __init__(self):
        self.seconds = 1.0

    def __call__(self):
        return self.seconds

    def add_delay(self, function, seconds):
        def call_with_delay(*arguments):
            self.seconds += seconds
            return function(*arguments)

        return call_with_delay


def test_compute_data_wait_fraction_weights_rows_by_duration():
    assert compute_data_wait_fraction(ROWS) == 0.25


def test_compute_data_wait_fraction_is_none_without_measurements():
    assert compute_data_wait_fraction(ROWS[:2]) is None


@pytest.mark.slow
@pytest.mark.parametrize(("load_seconds", "advises"), [(0.75, True), (0.125, False)])
def test_train_reports_data_wait_and_advises_only_if_large(train, tmp_path, monkeypatch, caplog, load_seconds, advises):
    clock = FakeClock()
    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(
        TrainingBatchDataset, "__getitem__", clock.add_delay(TrainingBatchDataset.__getitem__, load_seconds)
    )
    monkeypatch.setattr(PairModule, "loss_of", clock.add_delay(PairModule.loss_of, 1 - load_seconds))
    with caplog.at_level("INFO"):
        summary = train(NO_VALIDATION | {"data.workers": 0})

    # A step takes one second. The wait for the first batch includes the workers' start, and is not counted.
    fractions = read_metric_by_step(tmp_path / "run", "data_wait_fraction")
    assert [fractions[2], fractions[3]] == pytest.approx([load_seconds] * 2)
    assert summary["data_wait_fraction"] == pytest.approx(3 * load_seconds / 4)
    assert f"waited for data {summary['data_wait_fraction']:.0%}" in caplog.text
    assert ("relood data shrink --shards" in caplog.text) == advises
