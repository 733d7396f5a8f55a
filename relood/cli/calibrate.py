"""Set a detector's threshold from known images of another camera or site, or from unknown images."""

from typing import Any

import relood
from relood.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("detector", metavar="FILE", help="a detector written by `relood fit`")
    parser.add_list_option("--known", metavar="IMAGES", help="unlabeled images of known classes")
    parser.add_accept_option(default="the detector's")
    parser.add_list_option("--unknown", metavar="IMAGES", help="images that the detector should reject")
    parser.add_argument("--max-false-accept", type=float, metavar="RATE", help="fraction of unknown images to accept")
    parser.add_argument("--out", required=True, metavar="FILE")
    parser.add_data_root_option()


def run(**options: Any) -> None:
    from relood.inference.conformal import count_required_images

    detector = relood.calibrate(**options)
    metadata = detector.metadata
    print(f"Wrote {options['out']}. Threshold: {float(detector.threshold):.4g}.")
    if max_false_accept := options.get("max_false_accept"):
        print(
            f"It is expected to accept at most {100 * max_false_accept:g}% of unknown images. That rate needs "
            f"{count_required_images(1 - max_false_accept)} distinct ones, and {metadata['unknown_images']} were used."
        )
    print(
        f"By {metadata['calibration_images']} known images, "
        f"it is expected to accept {metadata['expected_acceptance']:.1%} of new known images."
    )
    if "known" in options:
        print(f"The previous threshold accepted {metadata['accepted_before']:.1%} of the calibration images.")
