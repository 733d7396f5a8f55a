import numpy as np
import pytest
import torch

from relood.fitting.class_probability import fit_temperature


@pytest.mark.parametrize("temperature", [1e-6, 0.05, 300])
def test_fit_temperature_recovers_generating_temperature(temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0].numpy()
    assert fit_temperature(logits * temperature, labels, np.ones(4000)) == pytest.approx(temperature, rel=0.05)


def test_fit_temperature_follows_rule_of_succession_without_errors():
    class_scores = torch.tensor([[1.0, 0.0]]).repeat(18, 1)
    temperature = fit_temperature(class_scores, np.zeros(18, np.int64), np.ones(18))
    assert (class_scores[0] / temperature).softmax(0)[0] == pytest.approx(19 / 20, abs=1e-3)
