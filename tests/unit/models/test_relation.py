import numpy as np
import pytest
import torch
from torch import nn

from relood import UserError
from relood.models.relation import HeadShape, RelationHead, score_pairs, score_pairs_in_chunks


def create_head_and_inputs(depth):
    head = RelationHead(10, HeadShape(24, depth, 3, 8, init_std=0.2))
    return head, torch.randn(5, 10, requires_grad=True), torch.combinations(torch.arange(5))


def compute_reference_scores(head, features, pairs):
    """Run timm's blocks on every token of every pair."""
    tokens = torch.cat([head.cls_token.expand(len(pairs), -1, -1), head.proj(features[pairs])], 1)
    class_tokens = nn.Sequential(*head.blocks)(tokens)[:, 0]
    return head.output(head.embed(head.norm(class_tokens)).relu())[:, 0]


def test_relation_head_has_published_parameter_count():
    with torch.device("meta"):
        head = RelationHead(512, HeadShape())
    assert sum(parameter.numel() for parameter in head.parameters()) == pytest.approx(28.9e6, rel=0.002)


@pytest.mark.parametrize("depth", [1, 3])
def test_relation_head_matches_timm_blocks_in_scores_and_gradients(depth):
    head, features, pairs = create_head_and_inputs(depth)
    scores, _ = head(features, pairs)
    expected = compute_reference_scores(head, features, pairs)
    torch.testing.assert_close(scores, expected)
    leaves = [features, *head.parameters()]
    torch.testing.assert_close(torch.autograd.grad(scores.sum(), leaves), torch.autograd.grad(expected.sum(), leaves))


@pytest.mark.parametrize("depth", [1, 3])
def test_relation_head_is_symmetric(depth):
    head, features, pairs = create_head_and_inputs(depth)
    swapped_scores, _ = head(features, pairs.flip(1))
    torch.testing.assert_close(swapped_scores, compute_reference_scores(head, features, pairs))


def test_relation_head_keeps_float32_scores_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        scores, _ = RelationHead(10, HeadShape(24, 1, 3, 8))(torch.randn(2, 10), torch.tensor([[0, 1]]))
    assert scores.dtype == torch.float32
    assert scores != scores.bfloat16()


def test_relation_head_rejects_width_not_divisible_by_heads():
    with pytest.raises(UserError, match=r"width 10.*heads 3"):
        RelationHead(4, HeadShape(width=10, heads=3))


def test_score_pairs_in_chunks_matches_single_call():
    head, features, _ = create_head_and_inputs(depth=1)
    pairs = np.random.default_rng(0).integers(1, 5, size=(600, 2))
    chunks = list(score_pairs_in_chunks(head, features, pairs, torch.device("cpu")))
    expected, _ = score_pairs(head, features, torch.from_numpy(pairs))
    assert len(chunks) == 2
    torch.testing.assert_close(torch.cat([scores for scores, _ in chunks]), expected)
