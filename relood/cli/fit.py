"""Fit a detector to your own classes, and save it as one file."""

from typing import Any

import relood
from relood.cli.parser import SOURCE_HELP, Parser, add_precision_option
from relood.inference.performance_estimate import format_list


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--support", metavar="S", help=SOURCE_HELP)
    parser.add_argument("--out", required=True, metavar="FILE")
    parser.add_model_options()
    parser.add_argument("--from", dest="from_", metavar="FILE", help="extend this detector with the support set")
    parser.add_list_option("--remove", metavar="CLASS", help="remove these classes from the --from detector")
    parser.add_argument("--detector", metavar="D", help="name or name:key=value,… (default: auto)")
    parser.add_list_option("--unlabelled", metavar="IMAGES", help="unlabeled images from the deployment domain")
    parser.add_accept_option(default="0.95")
    parser.add_resize_option()
    add_precision_option(parser)
    parser.add_data_root_option()


def run(**options: Any) -> None:
    detector = relood.fit(**options)
    metadata = detector.metadata
    unlabeled_count = metadata["unlabelled_images"]
    adaptation = f" Unlabeled images: {unlabeled_count}." if unlabeled_count else ""
    print(f"Wrote {options['out']}. Classes ({len(detector.classes)}): {format_list(detector.classes)}.{adaptation}")
    print(
        f"Threshold: {float(detector.threshold):.4g}, calibrated on {metadata['calibration_images']} images "
        f"to accept {metadata['expected_acceptance']:.1%} of new known images."
    )
    assert detector.performance_estimate is not None
    for line in detector.performance_estimate.describe(metadata["asked_acceptance"]):
        print(line)
