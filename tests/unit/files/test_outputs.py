import io

import numpy as np
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

from relood.errors import UserError
from relood.files import headers
from relood.files.outputs import FileType, validate_output_path

FILE_TYPES = {
    "csv": FileType.from_csv_header("", ("path", "score"), ("path", "score", "p_value")),
    "csv columns": FileType.from_csv_leading_columns("", ("step", "loss")),
    "json": FileType.from_json_keys("", ("format", "versions"), lambda content: "relood" in content["versions"]),
    "safetensors": FileType.from_safetensors_metadata("", "relood"),
    "onnx": FileType.from_onnx_metadata("", ("size", "view")),
    "npz": FileType.from_zip_member("", "relood.npy"),
    "html": FileType.from_html_title("", "relood score"),
    "magic": FileType.from_magic_bytes("", b"\x89PNG"),
}


def encode_safetensors(**metadata):
    return safetensors.numpy.save({"weight": np.ones(100)}, metadata)


def encode_onnx(**metadata):
    weight = numpy_helper.from_array(np.ones(10_000), "weight")
    model = helper.make_model(helper.make_graph([], "graph", [], [], [weight]))
    helper.set_model_props(model, metadata)
    return model.SerializeToString()


def encode_npz(*names):
    buffer = io.BytesIO()
    np.savez(buffer, **dict.fromkeys(names, np.ones(1)))
    return buffer.getvalue()


# The content of each file, and the one of FILE_TYPES that it matches.
FILES = {
    "csv": (b"path,score\na.jpg,1\n", "csv"),
    "csv with second header": (b"path,score,p_value\n", "csv"),
    "csv with added column": (b"path,score,notes\n", None),
    "csv saved with CRLF": (b"path,score\r\n", None),
    "csv with leading columns": (b"step,loss,r2\n", "csv columns"),
    "json": (b'{"format": 2, "versions": {"relood": "0"}, "suite": ""}', "json"),
    "json in other order": (b'{"versions": {"relood": "0"}, "format": 2}', None),
    "json failing condition": (b'{"format": 2, "versions": {}}', None),
    "json of wrong type": (b'{"format": 2, "versions": 1}', None),
    "json nested deeply": (b'{"a":' + b"[" * 100_000, None),
    "safetensors": (encode_safetensors(relood="{}"), "safetensors"),
    "safetensors truncated": (encode_safetensors(relood="{}")[:-100], "safetensors"),
    "safetensors of user": (encode_safetensors(format="pt"), None),
    "onnx": (encode_onnx(classes="[]", size="32", view="crop"), "onnx"),
    "onnx truncated": (encode_onnx(size="32", view="crop")[:1000], None),
    "onnx of user": (encode_onnx(size="view"), None),
    "npz": (encode_npz("relood", "features"), "npz"),
    "npz of user": (encode_npz("features", "relood"), None),
    "html": (b"<!doctype html>\n<head>\n<title>relood score</title>\n<svg><title>x</title></svg>", "html"),
    "html of other command": (b"<!doctype html><title>relood audit</title>", None),
    "html saved by browser": (b"<!DOCTYPE html><title>relood score</title>", None),
    "magic": (b"\x89PNG\r\n", "magic"),
    "random": (np.random.default_rng(0).bytes(1 << 17), None),
    "zeros": (bytes(1 << 17), None),
    "empty": (b"", None),
}


@pytest.mark.parametrize("name", FILES)
def test_file_type_matches_only_its_format(tmp_path, name):
    content, expected_type = FILES[name]
    (tmp_path / "file").write_bytes(content)
    matching_types = [key for key, file_type in FILE_TYPES.items() if file_type.matches(tmp_path / "file")]
    assert matching_types == ([expected_type] if expected_type else [])


def test_file_type_does_not_parse_json_over_limit(tmp_path, monkeypatch):
    content, _ = FILES["json"]
    (tmp_path / "file").write_bytes(content)
    monkeypatch.setattr(headers, "MAX_JSON_BYTES", len(content) - 1)
    assert not FILE_TYPES["json"].matches(tmp_path / "file")


@pytest.mark.parametrize("source", [None, "", "missing", ".", np.ones(2)], ids=repr)
def test_file_type_matches_only_existing_files(source):
    assert not FileType("any file", lambda path: True).matches(source)


def test_validate_output_path_rejects_unparsable_file(tmp_path):
    (tmp_path / "out.json").write_bytes(b"{\xff")
    with pytest.raises(UserError, match=r"out\.json exists and is not a result"):
        validate_output_path(tmp_path / "out.json", FileType.from_json_keys("a result", ["format"]))


def test_validate_output_path_ignores_array_inputs(tmp_path):
    output = tmp_path / "scores.csv"
    output.write_text("path,score\n")
    assert validate_output_path(output, FILE_TYPES["csv"], [np.ones((2, 3)), None]) == output
