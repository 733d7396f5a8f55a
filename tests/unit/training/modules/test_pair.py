import math

import pytest
import torch
from sklearn.linear_model import LinearRegression

import relood
from relood.data.datasets import Batch
from relood.models.relation import HeadShape, RelationHead
from relood.training import PairModule
from tests.helpers.training import NO_VALIDATION, TINY_ENCODER, TINY_HEAD, read_metric_by_step


class ExponentialLoss(torch.nn.Module):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.scale = scale

    def forward(self, scores, labels):
        return (-self.scale * labels * scores).exp().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "output_count"),
    [
        ({"model.loss": "SCE"}, 2),
        ({"model.loss.base": "SCE", "model.loss": "focal"}, 2),
        ({"model.loss": "Hinge", "model.loss.delta": "1e-1", "data.pairing": "independent"}, 1),
        ({"model.loss": f"{__name__}.ExponentialLoss", "model.loss.scale": 2}, 1),
    ],
)
def test_head_output_count_follows_loss(train, tmp_path, overrides, output_count):
    train(overrides | {"trainer.max_steps": 1})
    assert relood.load_model(tmp_path / "run").relation.output.out_features == output_count


@pytest.mark.slow
def test_initial_bce_loss_is_at_chance_with_accumulation(train, tmp_path):
    train(NO_VALIDATION | {"trainer.accumulate_grad_batches": 3, "trainer.max_steps": 1})
    assert read_metric_by_step(tmp_path / "run", "loss") == pytest.approx({1: math.log(2)}, abs=0.05)


def test_shuffle_features_standardizes_and_permutes_at_each_step():
    torch.manual_seed(0)
    module = PairModule(head=TINY_HEAD, shuffle_features=True, **TINY_ENCODER)
    head_inputs = []
    module.head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    features = 3 + torch.rand(4, 96)
    batch = Batch(features, torch.arange(4), torch.tensor([0, 0, 1, 1]), torch.tensor([[0, 1], [1, 2]]), 2, {}, None)
    for _ in range(2):
        module.loss_of(batch)
    assert not torch.equal(*head_inputs)
    for shuffled in head_inputs:
        torch.testing.assert_close(shuffled @ shuffled.T / 96, features.corrcoef(), atol=1e-3, rtol=0)


@torch.no_grad()
def test_orthogonal_head_initially_embeds_cosine_similarity():
    torch.manual_seed(0)
    first = torch.randn(2000, 64)
    cosines = torch.rand(2000, 1)
    second = cosines * first + (1 - cosines**2).sqrt() * torch.randn(2000, 64)
    features = torch.nn.functional.layer_norm(torch.cat([first, second]), (64,))
    pairs = torch.arange(4000).view(2, -1).T

    def compute_explained_variance(orthogonal):
        _, embeddings = RelationHead(64, HeadShape(64, 1, 2, 0, orthogonal=orthogonal))(features, pairs)
        regression = LinearRegression().fit(embeddings[:1000], cosines[:1000])
        return regression.score(embeddings[1000:], cosines[1000:])

    baseline = compute_explained_variance(orthogonal=False)
    assert compute_explained_variance(orthogonal=True) > max(0.5, baseline + 0.2)
