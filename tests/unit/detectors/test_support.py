import numpy as np
import pytest
import torch

from relood import UserError
from relood.detectors import Support
from relood.detectors.support import select_subset

FEATURES = torch.tensor([[0.0, 1], [2, 3], [4, 5], [10, 11]])


def test_support_renumbers_labels_in_sorted_order():
    support = Support(FEATURES, torch.tensor([7, -2, 7, 3]))
    assert support.labels.tolist() == [2, 0, 2, 1]
    assert support.original_labels.tolist() == [-2, 3, 7]


def test_class_means_applies_transforms():
    support = Support(FEATURES, torch.tensor([1, 0, 1, 0])).map(torch.neg)
    assert support.class_means().tolist() == [[-6, -7], [-2, -3]]


def test_select_subset_reads_selected_features_in_order():
    subset = select_subset(Support(FEATURES, torch.tensor([1, 0, 1, 0])), np.array([3, 0]))
    assert subset.read_all().tolist() == [[10, 11], [0, 1]]
    assert subset.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (FEATURES, [0, 1, 0], r"`labels`.*\(4,\).*\(3,\)"),
        (FEATURES, [0.0, 1.0, 0.0, 1.0], "`labels`.*float32"),
        (FEATURES[:0], [], "`features`.*got 0"),
    ],
    ids=["too few labels", "float labels", "empty"],
)
def test_support_rejects_invalid_arguments(features, labels, message):
    with pytest.raises(UserError, match=message):
        Support(features, torch.tensor(labels))
