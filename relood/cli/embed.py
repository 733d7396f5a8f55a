"""Extract features to an .npz file, which the other commands accept instead of images."""

from typing import Any

import relood
from relood.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGES", help="directories, list files and images")
    parser.add_argument("--out", required=True, metavar="FILE.npz")
    parser.add_model_options()
    parser.add_resize_option()
    parser.add_argument(
        "--intensity-window",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="sample values of black and white in images with more than 8 bits (default: the images' range)",
    )
    parser.add_data_root_option()
    parser.add_extraction_options()


def run(**options: Any) -> None:
    arrays = relood.embed(**options)
    image_count, feature_dim = arrays["features"].shape
    classes = f"of {len(set(arrays['labels'])):,} classes" if "labels" in arrays else "with no labels"
    print(f"Wrote {options['out']}: {image_count:,} images {classes}, {feature_dim:,} dimensions.")
