import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from relood.fitting.cross_validation import split_by_group


@given(group_counts=st.lists(st.integers(1, 12), min_size=1, max_size=6), group_size=st.integers(1, 3))
def test_split_by_group_holds_out_each_group_once_and_keeps_every_class(group_counts, group_size):
    labels = np.repeat(np.arange(len(group_counts)), group_counts).repeat(group_size)
    group_ids = np.arange(len(labels)) // group_size * 7  # identifiers need not be consecutive
    held_out_counts = np.zeros(len(labels), int)

    for train, held_out in split_by_group(labels, group_ids, 5, np.random.default_rng(0)):
        assert len(held_out) > 0 and len(train) + len(held_out) == len(labels)
        assert not np.isin(group_ids[held_out], group_ids[train]).any()
        assert set(labels[train]) == set(labels)
        held_out_counts[held_out] += 1

    has_other_group = np.array(group_counts)[labels] > 1
    assert held_out_counts.tolist() == has_other_group.tolist()
