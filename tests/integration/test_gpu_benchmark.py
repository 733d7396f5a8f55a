import re
from importlib import import_module
from pathlib import Path

import pytest

import relood


@pytest.mark.slow
@pytest.mark.release
def test_gpu_benchmark_prints_every_row_at_tiny_scale(monkeypatch, tmp_path):
    """It runs on the CPU here, so that the script still works when someone has a GPU for it."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path / "cache"))
    benchmark, train = import_module("benchmarks.gpu"), relood.train
    tiny = {"model.encoder": "test_resnet", "model.size": 32, "model.head.width": 12, "model.compile": False}
    tiny |= {"data.batch_size": 8, "data.pairs_per_step": 8, "data.val_images": 8, "data.augment_on": "device"}
    monkeypatch.setattr(relood, "train", lambda *arguments, overrides: train(*arguments, overrides=overrides | tiny))
    constants = {"_CLASS_COUNT": 4, "_EVALUATION_SHAPE": (1, 1), "_ENCODERS": ["test_resnet"]}
    for name, value in (
        constants | {"_BATCH_STEPS": (4, 6), "_RESIDENT_STEPS": (2, 2), "_RESEND_STEPS": (2, 2)}
    ).items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(benchmark, "get_default_worker_count", lambda _: 1)
    monkeypatch.setattr("benchmarks.gpu_baselines._PAIRS_PER_BATCH", 1)
    rows = list(benchmark.measure_rows(tmp_path))
    values = [float(re.match(r".{46} *([\d.]+)", row)[1]) for row in rows]
    assert len(values) == 5 and min(values) > 0, rows
