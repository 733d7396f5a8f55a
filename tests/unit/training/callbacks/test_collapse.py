from types import SimpleNamespace

import pytest

from relood import UserError
from relood.training.callbacks.collapse import CollapseGuard


@pytest.mark.slow
def test_collapse_guard_warns_twice_then_stops_constant_head(train, caplog):
    with pytest.raises(UserError, match="step 3 the relation head has collapsed"):
        train({"model.head.init_std": 1e-9, "model.optimizer.lr": 0, "trainer.val_check_interval": 1})
    assert caplog.text.count("has collapsed") == 2


@pytest.mark.parametrize(("step", "pair_auroc", "warns"), [(900, 0.7, False), (9, 0.52, False), (900, 0.52, True)])
def test_collapse_guard_warns_of_saturated_head_only_late_and_at_chance(caplog, step, pair_auroc, warns):
    metrics = {"score_spread": 0.1, "pair_accuracy": 0.5, "pair_auroc": pair_auroc}
    trainer = SimpleNamespace(callback_metrics=metrics, global_step=step, sanity_checking=False, is_global_zero=True)
    CollapseGuard().on_validation_end(trainer, None)
    assert bool(caplog.text) == warns
    assert (f"step {step} the relation head has collapsed" in caplog.text) == warns
