"""The columns and rows of the CSV that `relood score` writes."""

import math
from dataclasses import dataclass
from pathlib import Path

from relood.files.headers import read_csv_header
from relood.files.outputs import FileType
from relood.inference.predictions import Prediction

_LEADING_COLUMNS = ["path", "score", "known", "class", "p_value", "class_probability"]
# Release 0.1.0 wrote the first four columns, and 0.2.0 the first five.
_PREVIOUS_HEADERS = [_LEADING_COLUMNS[:4], _LEADING_COLUMNS[:5]]
_CLUSTER_COLUMN = "cluster"


@dataclass(frozen=True)
class CsvFormat:
    """The optional columns, which follow the leading ones.

    Attributes:
        class_count: The number of classes in each row. Each after the first adds a name and a probability.
        has_cluster: Whether the last column is the review page's cluster.
    """

    class_count: int
    has_cluster: bool

    def list_columns(self) -> list[str]:
        columns = list(_LEADING_COLUMNS)
        for rank in range(2, self.class_count + 1):
            columns += [f"class_{rank}", f"class_probability_{rank}"]
        if self.has_cluster:
            columns.append(_CLUSTER_COLUMN)
        return columns

    def format_row(self, prediction: Prediction) -> list[object]:
        """Return the cells of `prediction`. None is an empty cell."""
        row: list[object]
        if prediction.error:
            row = [prediction.path, None, "false", f"unreadable: {prediction.error}"]
            return row + [None] * (len(self.list_columns()) - len(row))
        known = "true" if prediction.known else "false"
        p_value = None if math.isnan(prediction.p_value) else prediction.p_value
        row = [
            prediction.path,
            prediction.score,
            known,
            prediction.nearest_class,
            p_value,
            prediction.class_probability,
        ]
        for ranked_class in prediction.top_classes[1:]:
            row += ranked_class
        if self.has_cluster:
            row.append(prediction.cluster)
        return row


def _has_predictions_header(path: Path) -> bool:
    """Match only the headers that `score` writes. A file with other columns, or with CRLF, has been edited."""
    columns, ends_in_line_feed = read_csv_header(path)
    class_count = 1 + (len(columns) - len(_LEADING_COLUMNS)) // 2
    expected_columns = CsvFormat(class_count, _CLUSTER_COLUMN in columns).list_columns()
    return ends_in_line_feed and columns in (expected_columns, *_PREVIOUS_HEADERS)


PREDICTIONS_FILE = FileType("a previous output of `relood score`", _has_predictions_header)
