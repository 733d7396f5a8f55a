import torch
import torch.nn.functional as F

from relood.models.model import Model
from tests.helpers.networks import PIXELS


def test_ensemble_concatenates_normalized_member_features(make_tiny_model):
    members = [make_tiny_model(0), make_tiny_model(1)]
    expected = torch.cat([F.normalize(member(PIXELS)) for member in members], 1)
    torch.testing.assert_close(Model.from_ensemble(members)(PIXELS), expected)


def test_adding_to_ensemble_flattens_members(make_tiny_model):
    first, second, third = (make_tiny_model(seed) for seed in range(3))
    assert (first + second + third).members == [first, second, third]
