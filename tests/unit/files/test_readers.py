import pytest

from relood.errors import UserError
from relood.files import read_yaml

EXPONENTIAL_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("tasks:\n\t- a", "line 2, .*tabs", id="tab"),
        pytest.param("name: a\nname: b", "line 2, .*duplicate key 'name'", id="duplicate key"),
        pytest.param("name: !!python/object/apply:os.getcwd []", "not valid YAML", id="Python tag"),
        pytest.param("just words", "key: value", id="scalar"),
        pytest.param("a: " + "[" * 50 + "]" * 50, "32 levels", id="deep"),
        pytest.param("a: " + "[" * 100_000, "nesting", id="very deep"),
        pytest.param("a: " + "x" * 5_000_000, "4 MB", id="large"),
        pytest.param(EXPONENTIAL_ALIASES, "500,000 values", id="aliases"),
        pytest.param("a: &a [*a]", r"recursive alias \*a", id="cycle"),
    ],
)
def test_read_yaml_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"file\.yaml.*{message}"):
        read_yaml(tmp_path / "file.yaml")
