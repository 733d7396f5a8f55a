import jinja2
import pytest

from relood.rendering import create_page_file_type, render_template, shorten_path, write_page


def test_render_template_escapes_values():
    assert "<h1>relood &lt;b&gt;</h1>" in render_template("base.html.jinja", {"command": "<b>"})


def test_render_template_rejects_undefined_variable():
    with pytest.raises(jinja2.UndefinedError, match="command"):
        render_template("base.html.jinja", {})


def test_page_file_type_matches_only_its_command(tmp_path):
    write_page(tmp_path / "page.html", "base")
    assert create_page_file_type("base").matches(tmp_path / "page.html")
    assert not create_page_file_type("score").matches(tmp_path / "page.html")


@pytest.mark.parametrize(("path", "expected"), [("/home/user/cats/1.jpg", "cats/1.jpg"), ("/1.jpg", "1.jpg")])
def test_shorten_path_keeps_at_most_parent_directory(path, expected):
    assert shorten_path(path) == expected
