import pytest

from relood.cli.parser import Parser, parse_overrides
from relood.errors import UserError


@pytest.fixture
def parser():
    parser = Parser(prog="relood example")
    parser.add_argument("images")
    parser.add_argument("--from", dest="from_")
    parser.add_data_root_option()
    parser.add_model_options()
    return parser


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `data_root` or `from_`.", "Pass --data-root or --from."),
        ("`images` is positional, and `seed` is no option here.", None),
        ("Run `relood data check`; the file data_root is unchanged.", None),
    ],
)
def test_replace_parameter_names_changes_only_options_of_command(parser, message, expected):
    assert parser.replace_parameter_names(message) == (expected or message)


def test_parser_omits_options_that_were_not_passed(parser):
    assert vars(parser.parse_args(["a.jpg"])) == {"images": "a.jpg"}


def test_parser_rejects_preprocessing_option_without_model(parser):
    with pytest.raises(UserError, match=r"--size.*--model"):
        parser.parse_args(["a.jpg", "--size", "32"])


def test_parse_overrides_accepts_separate_and_joined_values():
    arguments = ["--data.root", "a=b", "--model.loss.delta=-0.5", "--seed", "-1"]
    assert parse_overrides(arguments) == {"data.root": "a=b", "model.loss.delta": "-0.5", "seed": "-1"}


@pytest.mark.parametrize("arguments", [["--data.root"], ["--data.root", "--seed", "1"], ["data.root"]])
def test_parse_overrides_rejects_key_without_value(arguments):
    with pytest.raises(UserError, match=r"data\.root"):
        parse_overrides(arguments)
