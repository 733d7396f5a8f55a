"""Find outliers, label errors and near-duplicates in labeled images."""

import sys
from typing import Any

import relood
from relood.cli.parser import SOURCE_HELP, Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--support", required=True, metavar="S", help=SOURCE_HELP)
    parser.add_model_options()
    parser.add_argument("--csv", metavar="FILE", help="write the CSV to this file instead of stdout")
    parser.add_argument("--html", metavar="FILE", help="write a review page with thumbnails to this file")
    parser.add_resize_option()
    parser.add_data_root_option()


def run(**options: Any) -> None:
    from relood.data_quality.audit import write_findings_csv

    findings = relood.audit(**options)
    if "csv" not in options:
        write_findings_csv(sys.stdout, findings)
