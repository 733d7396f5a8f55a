"""Predict whether each image belongs to a known class."""

import sys
from typing import Any

from relood.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("detector", metavar="FILE", help="a detector written by `relood fit` or `relood export`")
    parser.add_argument("images", nargs="+", metavar="IMAGES", help="images, directories, list files and embeddings")
    parser.add_accept_option(default="the detector's")
    parser.add_argument("--top-k", type=int, metavar="K", help="list the K most probable classes of each image")
    parser.add_argument("--csv", metavar="FILE", help="write the CSV to this file instead of stdout")
    parser.add_argument("--html", metavar="FILE", help="write a review page, and add its clusters to the CSV")
    parser.add_argument("--support", metavar="S", help="the source of the review page's class examples")


def run(**options: Any) -> int:
    from relood.inference.score import stream_predictions

    options.setdefault("csv", sys.stdout)
    unreadable_count = sum(bool(prediction.error) for prediction in stream_predictions(**options))
    return 2 if unreadable_count else 0
