"""Export a fitted detector as one ONNX graph, from pixels to predictions."""

from typing import Any

import relood
from relood.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("detector", metavar="FILE", help="a detector written by `relood fit`")
    parser.add_argument("--onnx", required=True, metavar="OUT")


def run(**options: Any) -> None:
    print(relood.export(**options))
