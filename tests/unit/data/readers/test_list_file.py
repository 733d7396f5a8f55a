import pytest

from relood.data.sources import load_image_list
from relood.errors import UserError
from tests.helpers.file_trees import list_relative_images

ROWS = [("café/a 1.jpg", "sea lion"), ("b/2.PNG", "dog"), ("b/it's.webp", "dog")]


def format_rows(pattern, end="\n"):
    return "".join(pattern.format(*row) + end for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        *map(format_rows, ["{} {}", "{}\t{}", "{},{}", "{};{}", "{}, {}", "{} | {}", " {}   {} "]),
        *map(format_rows, ['"{}","{}"', '"{}" {}', "./{} {}", "{},{},,", "{}\u00a0{}"]),
        format_rows("{} {}", "\r\n"),
        format_rows("{} {}", "\r"),
        format_rows("{},{}", "\n,\n\n"),
        "\ufeff" + format_rows("{} {}"),
        format_rows("{} {}").replace("/", "\\"),
        "path label\n" + format_rows("{} {}"),
        "My images\n\nPath;Label\n" + format_rows("{};{}"),
        "sep=;\n" + format_rows("{};{}"),
        "label,path\n" + format_rows("{1},{0}"),
        format_rows("{1},{0}"),
        ",file,Class,split\n" + format_rows("7,{},{},train"),
        "path,label,notes\n" + format_rows('{},{},"two\n\n""lines"""'),
        "path,label,notes\n" + format_rows('{},{},"unclosed'),
        "path label split\n" + format_rows("{} {} train"),
        "file split class\n" + format_rows("{} val {}"),
        "filename, dog, sea lion\n" + format_rows("{}, {}").replace("dog", "1, 0").replace("sea lion", "0, 1"),
        "# made by hand\n" + format_rows("{} {}") + "# b/3.jpg dog\n",
    ],
)
def test_read_list_accepts_common_formats(tmp_path, text):
    (tmp_path / "list.txt").write_text(text, newline="")
    assert list_relative_images(load_image_list(tmp_path / "list.txt"), tmp_path) == ROWS


def test_read_list_decodes_space_separated_one_hot_rows(tmp_path):
    (tmp_path / "list.txt").write_text("file cat dog\na.jpg 0 1\nb.jpg 1 0\n")
    samples = load_image_list(tmp_path / "list.txt")
    assert list_relative_images(samples, tmp_path) == [("a.jpg", "dog"), ("b.jpg", "cat")]


def test_read_list_resolves_paths_against_list_directory(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/s.txt").write_text("a.jpg 0\n")
    assert list(load_image_list(tmp_path / "lists/s.txt").paths) == [str(tmp_path / "lists/a.jpg")]


def test_read_list_keeps_separators_inside_paths(tmp_path):
    (tmp_path / "list.txt").write_text("a, b/x;1.jpg 10\na.jpg copy.jpg 2\n")
    samples = load_image_list(tmp_path / "list.txt")
    assert list_relative_images(samples, tmp_path) == [("a, b/x;1.jpg", "10"), ("a.jpg copy.jpg", "2")]


def test_read_list_normalizes_numeric_labels(tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg 10\nb.jpg 02\nc.jpg 2.0\nd.jpg 1.00E+01\n")
    samples = load_image_list(tmp_path / "list.txt")
    assert samples.classes == ("02", "10")
    assert samples.labels.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("labels", "classes", "fingerprint_classes"),
    [
        ("004410 000731", ("000731", "004410"), ("731", "4410")),
        ("10.0 2.0", ("2", "10"), ("2", "10")),
        ("1.0 1.5 1.50", ("1.0", "1.5", "1.50"), ("1", "1.5", "1.50")),
        ("+5 0", ("0", "+5"), ("0", "5")),
    ],
)
def test_read_list_keeps_spelling_of_numbers(tmp_path, labels, classes, fingerprint_classes):
    (tmp_path / "list.txt").write_text("".join(f"{label}.jpg {label}\n" for label in labels.split()))
    samples = load_image_list(tmp_path / "list.txt")
    assert (samples.classes, samples.fingerprint_classes) == (classes, fingerprint_classes)
    assert samples.map_labels(fingerprint_classes).tolist() == samples.labels.tolist()  # as a stored detector has them


@pytest.mark.parametrize("names", [["sea lion", "sea otter", "polar bear"], ["grade 1", "grade 2"], ["cat 0", "dog 1"]])
def test_read_list_accepts_spaces_in_all_labels(tmp_path, names):
    (tmp_path / "list.txt").write_text("".join(f"{index}.jpg {name}\n" for index, name in enumerate(names * 2)))
    assert load_image_list(tmp_path / "list.txt").classes == tuple(sorted(names))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.jpg 0\nb.jpg\n", "line 2, has no label"),
        (b"a.jpg,cat,train\n", "line 1, .* column 'label'"),
        (b"a.jpg cat train\nb.jpg dog val\n", "more columns"),
        (b"a.jpg 0 1\nb.jpg 1 0\n", "more columns"),
        (b"a.jpg cat 0.9\nb.jpg cat 0.7\n", "more columns"),
        (b"a.jpg cat 9\nb.jpg cat 7\nc.jpg dog 8\nd.jpg dog 6\n", "more columns"),
        (b"a.jpg cat day\nb.jpg cat night\nc.jpg dog day\nd.jpg dog night\n", "more columns"),
        (b"file,cat,dog\na.jpg,1,0\nb.jpg,1,1\n", "line 3, marks 2 classes"),
        (b"file,cat,dog\n-,-,-\na.jpg,1,0\n", "must name each class"),
        (b"id,breed\n000bec18,boston_bull\n", "extension"),
        (b"a.jpg 007\nb.jpg 7\n", "'007' and '7'"),
        (b"path label split\na.jpg cat train\nb.jpg test\n", "line 3"),
        (b"path,split,label\na.jpg,train\n", "line 2, has no label"),
        (b"a\0.jpg 0\n", "NUL"),
        (b"a.jpg Dog\nb.jpg dog\n", "'Dog' and 'dog'"),
        (b"a.jpg 0\nnonsense\n", "line 2"),
        (b"a 0\nb.jpg 0\nc 1\n", "line 3"),
        (b"a.jgp 0\nb.jpg 0\n", "line 1"),
        (b"\n\n", "no image"),
        ("a.jpg é".encode("utf-16"), "UTF-8"),
    ],
)
def test_read_list_rejects_ambiguous_content(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(UserError, match=rf"list\.txt.*{message}"):
        load_image_list(tmp_path / "list.txt")
