"""List the detectors, their model requirements and their options."""

from relood.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Each also takes clip=PERCENTILE; those on a classifier may take head=constant,alpha=A."


def run() -> None:
    from relood.detectors.registry import describe_detectors
    from relood.reports.console import print_table

    print_table(("detector", "needs", "options", "score"), describe_detectors())
