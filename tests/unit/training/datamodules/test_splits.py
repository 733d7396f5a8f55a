import pytest

from relood import UserError
from relood.training.datamodules.splits import load_train_validation_split


def test_split_holds_out_two_classes_for_small_fraction(color_dataset):
    train, validation, held_out_count = load_train_validation_split(color_dataset / "train", None, held_out=0.05)
    assert (len(train.classes), len(validation.classes), held_out_count) == (6, 2, 2)
    assert not set(validation.classes) & set(train.classes)


def test_split_rejects_holding_out_classes_of_three(color_dataset):
    with pytest.raises(UserError, match=r"3 classes.*hold out 2.*data\.held_out"):
        load_train_validation_split(color_dataset / "support", None, held_out=0.05)
