from relood.models.class_names import get_default_class_names, resolve_prediction_names
from tests.helpers.networks import CLASS_NAMES


def test_prediction_names_are_sorted_support_names_when_counts_match():
    assert resolve_prediction_names(get_default_class_names(3), ["bee", "cat", "ant"]) == ["ant", "bee", "cat"]


def test_prediction_names_are_output_indices_when_counts_differ():
    assert resolve_prediction_names(get_default_class_names(4), CLASS_NAMES) == ["0", "1", "2", "3"]


def test_prediction_names_are_unique_lemmas_for_imagenet():
    names = resolve_prediction_names(get_default_class_names(1000), CLASS_NAMES)
    assert names[:2] == ["tench", "goldfish"]
    assert len(set(names)) == 1000


def test_prediction_names_are_wordnet_ids_when_support_uses_them():
    assert resolve_prediction_names(get_default_class_names(1000), ["n01443537"])[1] == "n01443537"
