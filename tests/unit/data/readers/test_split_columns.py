import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relood.data.readers.split_columns import select_split_rows
from relood.data.sources import load_image_list
from relood.errors import UserError
from tests.helpers.packed_data import write_tar

LABELS = ["ant", "bee", "cat", "dog"]
SPLITS = ["Training", "Training", "valid", "test"]


@pytest.fixture(params=["csv", "txt", "npz", "parquet", "tar"])
def table(request, tmp_path):
    """A source of each type whose column `usage` contains `SPLITS`."""
    path = tmp_path / f"table.{request.param}"
    rows = list(zip(LABELS, SPLITS, strict=True))
    match request.param:
        case "csv":
            path.write_text("usage,path,label\n" + "".join(f"{split},{name}.jpg,{name}\n" for name, split in rows))
        case "txt":
            path.write_text("path usage label\n" + "".join(f"{name}.jpg {split} {name}\n" for name, split in rows))
        case "npz":
            np.savez(path, features=np.eye(4), labels=LABELS, usage=SPLITS, logits=np.eye(4), notes=[{}] * 4)
        case "parquet":  # each shard has one value
            for index, (name, split) in enumerate(rows):
                columns = {"image": [b""], "label": [name], "usage": pa.array([split]).dictionary_encode()}
                pq.write_table(pa.table(columns), tmp_path / f"part-{index}.parquet")
            return tmp_path
        case "tar":
            records = {f"{name}.json": json.dumps({"label": name, "usage": split}).encode() for name, split in rows}
            write_tar(path, records | {f"{name}.jpg": b"" for name in LABELS})
    return path


@pytest.mark.parametrize(
    ("selector", "options", "expected"),
    [
        ("", {}, ("ant", "bee")),
        ("", {"split": "test"}, ("dog",)),
        ("", {"labels": "optional"}, tuple(LABELS)),
        ("#val", {}, ("cat",)),
        ("#usage=test", {"labels": "optional"}, ("dog",)),
    ],
)
def test_load_image_list_reads_requested_split(table, selector, options, expected):
    assert load_image_list(f"{table}{selector}", **options).classes == expected


def test_load_image_list_rejects_missing_split(table):
    with pytest.raises(UserError, match="#query"):
        load_image_list(f"{table}#query")


def test_read_list_ignores_labels_of_other_splits(tmp_path):
    (tmp_path / "list.csv").write_text("path,label,\na.jpg,cat,train\nb.jpg,,test\nc.jpg,-1,test\n")
    assert load_image_list(tmp_path / "list.csv").classes == ("cat",)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["train2017", "val2017"], [True, False]),
        (["train", "query", "gallery"], [True, False, False]),
        (["test", "test"], None),
        (["train", "car", "bus"], None),
        (["needs evaluation", ""], None),
        (["0", "1"], None),
    ],
)
def test_select_split_rows_recognizes_column_by_values(values, expected):
    assert select_split_rows({"x": values}, "table", "train", None).mask == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": ["", "test"]}, "empty in 1 rows"),
        ({"x": ["train", "trian", "test"]}, "'trian'"),
        ({"x": ["val", "test"]}, "table#val"),
        ({"partition": ["0", "1"]}, "table#partition=1"),
        ({"is_train": ["True", "False"]}, "table#is_train=True"),
        ({"x": ["train", "test"], "y": ["test", "train"]}, "x, y"),
    ],
)
def test_select_split_rows_rejects_ambiguous_column(columns, message):
    with pytest.raises(UserError, match=message):
        select_split_rows(columns, "table", "train", None)
