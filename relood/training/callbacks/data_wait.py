"""The fraction of the training time that is spent waiting for the loader, and advice if it is large."""

import logging
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from relood.data.loader import resolve_worker_count

DATA_WAIT_KEY = "data_wait_fraction"
# Above this fraction, the report is a warning that lists remedies.
_MAX_ACCEPTABLE_FRACTION = 0.2
# A long run gets its advice after this much training, and a shorter one at its end.
_ADVICE_DELAY_SECONDS = 60

log = logging.getLogger(__name__)


def compute_data_wait_fraction(rows: Sequence[dict[str, float]]) -> float | None:
    """Return the mean over the `metrics.csv` rows that have the fraction, weighted by their durations."""
    wait_seconds = measured_seconds = previous_seconds = 0.0
    for row in rows:
        duration = row.get("seconds", previous_seconds) - previous_seconds
        previous_seconds += duration
        if DATA_WAIT_KEY in row:
            wait_seconds += duration * row[DATA_WAIT_KEY]
            measured_seconds += duration
    return wait_seconds / measured_seconds if measured_seconds else None


class DataWaitReporter:
    """Logs the fraction for this process's steps, which after a resume may have other workers and storage."""

    def __init__(self) -> None:
        self._wait_seconds = 0.0
        self._total_seconds = 0.0
        self._has_advised = False

    def add_interval(self, trainer: pl.Trainer, wait_seconds: float, total_seconds: float) -> None:
        self._wait_seconds += wait_seconds
        self._total_seconds += total_seconds
        if self._total_seconds >= _ADVICE_DELAY_SECONDS and self._needs_advice:
            self.log_fraction(trainer)

    def log_fraction(self, trainer: pl.Trainer) -> None:
        if not (self._total_seconds and trainer.is_global_zero):
            return
        message = f"Training waited for data {self._wait_seconds / self._total_seconds:.0%} of the time."
        if self._needs_advice and (remedies := _list_remedies(trainer)):
            log.warning("%s To load faster: %s.", message, "; ".join(remedies))
        else:
            log.info("%s", message)
        self._has_advised |= self._needs_advice

    @property
    def _needs_advice(self) -> bool:
        return not self._has_advised and self._wait_seconds > _MAX_ACCEPTABLE_FRACTION * self._total_seconds


def _list_remedies(trainer: Any) -> list[str]:
    datamodule = trainer.datamodule
    if not datamodule.decodes_images:
        return []
    worker_count = resolve_worker_count(trainer, datamodule.workers)
    remedies = [
        "train on a smaller copy, from `relood data shrink --shards`, on a local disk",
        f"give the job more cores, or raise data.workers from {worker_count}",
    ]
    if datamodule.augment_on == "host" and trainer.strategy.root_device.type == "cuda":
        remedies.insert(0, "set data.augment_on to device")
    return remedies
