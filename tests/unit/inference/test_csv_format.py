import pytest

from relood.inference.csv_format import PREDICTIONS_FILE


@pytest.mark.parametrize(
    ("header", "is_output"),
    [
        ("path,score,known,class\n", True),
        ("path,score,known,class,p_value\n", True),
        ("path,score,known,class,p_value,class_probability\n", True),
        ("path,score,known,class,p_value,class_probability,cluster\n", True),
        ("path,score,known,class,p_value,class_probability,class_2,class_probability_2,cluster\n", True),
        ("path,score,known,class,p_value,class_probability\r\n", False),
        ("path,score,known,class,p_value,class_probability,reviewer,comment\n", False),
        ("path,score,known,class,p_value,class_probability,cluster,comment\n", False),
        ("path,score\n", False),
    ],
)
def test_predictions_file_matches_only_unedited_headers(tmp_path, header, is_output):
    (tmp_path / "out.csv").write_bytes(header.encode())
    assert PREDICTIONS_FILE.matches(tmp_path / "out.csv") == is_output
