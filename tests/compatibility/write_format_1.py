"""Write the files of test_format_1.py. This runs with the code of that release, so it keeps that release's API."""

import json
import sys
from pathlib import Path

import relood

runs, detectors = json.loads(sys.argv[1])
for name, (preset, overrides) in runs.items():
    relood.train(preset, name, overrides=overrides)
    relood.train(preset, f"{name}-uninterrupted", overrides=overrides | {"trainer.max_steps": 7})
scores = {}
for name in detectors:
    scores[name] = [
        prediction.score for prediction in relood.fit("support", f"{name}.relood", "pairs", name).score("test")
    ]
Path("scores.json").write_text(json.dumps(scores))
for test in ("test", "other-test"):
    relood.evaluate("pairs", detector=detectors, support="support", test=test, out=f"results/{test}")
relood.r2("pairs", "train", pairs=60, out="results")
relood.sweep("sweep.yaml", "sweep")
