from pathlib import Path

import pytest

import relood
from relood import UserError
from relood.models.spec import PreprocessingOverrides, find_model_files, split_ensemble_name


@pytest.fixture
def weights_files():
    for name in ("a.pt", "b+c.pt"):
        Path(name).touch()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("b+c.pt", ["b+c.pt"]),
        ("b+c.pt+a.pt + resnet18", ["b+c.pt", "a.pt", "resnet18"]),
        ("resnet18+timm:test_resnet:a.pt", ["resnet18", "timm:test_resnet:a.pt"]),
    ],
)
def test_split_ensemble_name_keeps_plus_sign_in_existing_path(weights_files, name, expected):
    assert split_ensemble_name(name) == expected


@pytest.mark.parametrize(("name", "pattern"), [("a.pt+", r"'a\.pt\+'.*empty"), ("a+" * 20 + "a", "21 models.*16")])
def test_ensemble_name_is_rejected_when_malformed(weights_files, name, pattern):
    with pytest.raises(UserError, match=pattern):
        relood.load_model(name)


def test_find_model_files_lists_each_members_file(weights_files):
    assert find_model_files("timm:test_resnet:a.pt+timm:test_resnet:b+c.pt") == [Path("a.pt"), Path("b+c.pt")]


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"classes": ["ant", "bee", "ant"]}, "`classes`.*'ant' twice"),
        ({"mean": (124, 116, 104)}, "`mean`.*0 to 1.*124 116 104"),
        ({"mean": (0.5, 0.5)}, "`mean`.*got 2"),
        ({"std": 0}, "`std`.*above 0, got 0"),
        ({"size": (32, 32)}, r"`size`.*\(32, 32\)"),
    ],
)
def test_invalid_override_is_rejected(overrides, pattern):
    with pytest.raises(UserError, match=pattern):
        relood.load_model("timm:test_resnet:w.pt", **overrides)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"size": 32, "mean": (0.1, 0.2, 0.3), "std": 0.25}, " [32 px, mean 0.1 0.2 0.3, std 0.25]"),
        ({"classes": ["ant"]}, ""),
    ],
)
def test_label_suffix_shows_only_input_overrides(overrides, expected):
    assert PreprocessingOverrides.from_arguments(**overrides).label_suffix == expected
