"""The code blocks of the manual run as they are printed."""

import re
from pathlib import Path

import pytest

from relood.losses import Hinge
from tests.helpers.training import assert_identical

pytestmark = pytest.mark.slow

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def find_python_block(page, text):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if text in block)
    return block


@pytest.mark.usefixtures("restored_environment")
def test_trainer_example_trains_and_loads_best_checkpoint(write_class_images, tmp_path, monkeypatch):
    script = find_python_block("training.md", "pl.Trainer")
    assert len(script.strip().splitlines()) <= 10

    monkeypatch.chdir(tmp_path)
    write_class_images(tmp_path / "photos", ["a", "b", "c", "d"], 4)
    # The published head would spend most of the time on the default 6,000 validation pairs.
    monkeypatch.setattr("relood.training.modules.base._VALIDATION_PAIR_COUNT", 24)
    namespace = {}
    exec(script.replace("max_steps=1000", "max_steps=2").replace("batch_size=64", "batch_size=8"), namespace)

    assert namespace["trainer"].global_step == 2
    assert isinstance(namespace["best"].loss, Hinge)
    assert_identical(namespace["best"].state_dict(), namespace["module"].cpu().state_dict())
