"""Pre-train, evaluate and report on synthetic images, without downloads."""

from typing import Any

import relood
from relood.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--out", metavar="DIR", help="output directory (default: relood-demo)")


def run(**options: Any) -> None:
    from relood.reports.console import print_results

    results, separations, report_path = relood.demo(**options)
    print_results(results, separations=separations)
    print(f"Report: {report_path}")
