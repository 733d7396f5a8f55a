"""Train the episodic head that ships in the package, and write it there.

python scripts/build_head.py --data DIR --out RUN

DIR has the datasets that `benchmarks/episodic_head.py` lists. None of them is in a test suite.
"""

import argparse
import logging
import os
from pathlib import Path

from benchmarks.episodic_head import TRAINING_DATASETS, train_head
from safetensors.torch import save

import relood.models
from relood.files import atomic_write
from relood.models.episodic import PRETRAINED_HEAD_FILE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("RELOOD_TEST_DATA", "../shared/data"))
    parser.add_argument("--out", type=Path, required=True, help="the run directory")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("relood").setLevel(logging.INFO)
    head = train_head(options.data.resolve(), TRAINING_DATASETS, options.out)
    with atomic_write(Path(relood.models.__file__).with_name(PRETRAINED_HEAD_FILE)) as file:
        file.write(save(head.state_dict()))


if __name__ == "__main__":
    main()
