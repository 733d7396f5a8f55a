import math

import pytest
import torch

from relood import UserError
from relood.losses import BCE, SCE, CompressedMSE, Focal, Hinge

SCORES = [0.3, -1.2, 0.004, 2.0, -0.05]
DIFFERENT_CLASS_LOGITS = [-0.4, 0.1, 1.0, 2.5, -3.0]
LABELS = [1, 1, 1, -1, -1]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (BCE(), lambda s, y: -math.log(sigmoid(y * s))),
        (Focal(3), lambda s, y: -((1 - sigmoid(y * s)) ** 3) * math.log(sigmoid(y * s))),
        (Focal(2, slope=10), lambda s, y: -((1 - sigmoid(10 * y * s)) ** 2) * math.log(sigmoid(y * s))),
        *((CompressedMSE(c), lambda s, y, c=c: (2 / (1 + math.exp(-c * s)) - 1 - y) ** 2) for c in (1, 10, 50)),
        *((Hinge(delta), lambda s, y, delta=delta: max(0, delta - y * s)) for delta in (1, 0.1, 0.01)),
    ],
)
def test_one_output_loss_matches_formula(loss, formula):
    expected = sum(map(formula, SCORES, LABELS, strict=True)) / len(SCORES)
    assert loss.outputs == 1
    assert loss(torch.tensor(SCORES), torch.tensor(LABELS)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("loss", "gamma"), [(SCE(), 0), (Focal(3, "SCE"), 3)])
def test_two_output_loss_matches_formula(loss, gamma):
    true_label_probabilities = [
        math.exp(same if label > 0 else different) / (math.exp(same) + math.exp(different))
        for same, different, label in zip(SCORES, DIFFERENT_CLASS_LOGITS, LABELS, strict=True)
    ]
    expected = sum(-((1 - p) ** gamma) * math.log(p) for p in true_label_probabilities) / len(LABELS)
    scores = torch.tensor([SCORES, DIFFERENT_CLASS_LOGITS]).T
    assert loss.outputs == 2
    assert loss(scores, torch.tensor(LABELS)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", [BCE(), Focal(0.5), CompressedMSE(50), Hinge()])
def test_pair_loss_has_finite_gradients_with_large_scores(loss):
    scores = torch.tensor([1e4, -1e4, 1e4, -1e4], requires_grad=True)
    loss(scores, torch.tensor([1, 1, -1, -1])).backward()
    assert scores.grad.isfinite().all()


@pytest.mark.parametrize(
    ("loss_class", "parameter", "value"),
    [(Focal, "gamma", -1), (Focal, "slope", 0), (CompressedMSE, "c", 0), (Hinge, "delta", -0.5)],
)
def test_pair_loss_rejects_invalid_parameter(loss_class, parameter, value):
    with pytest.raises(UserError, match=f"`{parameter}`.*got {value}"):
        loss_class(**{parameter: value})
