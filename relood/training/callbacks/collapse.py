"""Detection of a collapsed relation head, which predicts the same for every pair."""

import logging
from typing import Any

import pytorch_lightning as pl

from relood.errors import require

# A head counts as constant if its scores' standard deviation, over their mean magnitude, is below this.
_MIN_SCORE_SPREAD = 1e-3
# This many consecutive validations of a constant head stop the run.
_CONSECUTIVE_COLLAPSE_LIMIT = 3
# A pair AUROC below this counts as chance level.
_CHANCE_AUROC = 0.55
# Before this step a saturated head often recovers, and is not reported.
_SATURATION_GRACE_STEPS = 100

_REMEDY = "a lower data.different_per_same or model.optimizer.lr"

log = logging.getLogger(__name__)


class CollapseGuard(pl.Callback):
    """Warns when a validation finds a constant or saturated head, and stops the run if it stays constant."""

    def __init__(self) -> None:
        self.consecutive_collapses = 0

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self.consecutive_collapses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.consecutive_collapses = state_dict["in_a_row"]

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        metrics = trainer.callback_metrics
        if trainer.sanity_checking or "score_spread" not in metrics:
            return
        is_constant = metrics["score_spread"] < _MIN_SCORE_SPREAD
        self.consecutive_collapses = self.consecutive_collapses + 1 if is_constant else 0
        message = f"At step {trainer.global_step} the relation head has collapsed"
        require(
            self.consecutive_collapses < _CONSECUTIVE_COLLAPSE_LIMIT,
            f"{message}: it gives every pair the same score; start a new run with {_REMEDY}.",
        )
        # A saturated head predicts one label for all pairs, and its scores vary only as noise.
        is_saturated = (
            trainer.global_step >= _SATURATION_GRACE_STEPS
            and metrics["pair_accuracy"] == 0.5
            and metrics["pair_auroc"] < _CHANCE_AUROC
        )
        if trainer.is_global_zero and (is_constant or is_saturated):
            log.warning("%s: it predicts the same label for every pair. If that persists, try %s.", message, _REMEDY)
