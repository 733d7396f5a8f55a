"""Cross-validation splits that are stratified by class, and never split a group of correlated images."""

from collections.abc import Iterator

import numpy as np

from relood.data.samples import ClassIndex


def split_by_group(
    labels: np.ndarray, group_ids: np.ndarray, fold_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the training and the held-out indices of up to `fold_count` folds. Every class stays in training."""
    positions, can_hold_out = _shuffle_groups(labels, group_ids, rng)
    # Renumber the eligible groups without gaps, so that no fold is empty.
    _, eligible_positions = np.unique(positions[can_hold_out], return_inverse=True)
    folds = np.full(len(labels), -1)
    folds[can_hold_out] = eligible_positions % fold_count
    for fold in range(folds.max() + 1):
        yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def split_by_class(
    labels: np.ndarray, group_ids: np.ndarray, fold_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the training, known and unknown indices of up to `fold_count` folds.

    The unknown images are entire held-out classes, and the known ones are held-out groups of the other classes.
    """
    positions, can_hold_out = _shuffle_groups(labels, group_ids, rng)
    class_count = labels.max() + 1
    class_folds = rng.permutation(class_count) % fold_count
    for fold in range(fold_count):
        is_unknown = class_folds[labels] == fold % class_count
        is_known = can_hold_out & (positions % fold_count == fold) & ~is_unknown
        if is_known.any():
            yield np.flatnonzero(~is_known & ~is_unknown), np.flatnonzero(is_known), np.flatnonzero(is_unknown)


def _shuffle_groups(
    labels: np.ndarray, group_ids: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Order the groups by class, and randomly within each class, so that round-robin folds are stratified.

    Returns:
        For each image, the position of its group in that order, and whether its class has another group to train on.
    """
    _, first_indices, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    groups_by_class = ClassIndex(labels[first_indices])
    order = groups_by_class.sample_each_class(len(first_indices), rng)
    return np.argsort(order)[group_indices], groups_by_class.sizes[labels] > 1
