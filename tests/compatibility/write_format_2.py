"""Write the files of test_format_2.py. This runs with the code of that release, so it keeps that release's API."""

import json
import sys
from pathlib import Path

import open_clip
import pytorch_lightning as pl
from relood.training.optimiser import Optimiser

import relood
from relood.losses import Hinge
from relood.models.relation import HeadShape
from relood.training import PairDataModule, PairModule
from relood.workflows import sweep

runs, detector_models, clip_config = json.loads(sys.argv[1])
open_clip.add_model_config(clip_config)

for name, (preset, overrides) in runs.items():
    relood.train(preset, name, overrides=overrides)
    relood.train(preset, f"{name}-uninterrupted", overrides=overrides | {"trainer.max_steps": 7})

module = PairModule(
    loss=Hinge(0.25),
    head=HeadShape(16, 1, 2, 8),
    encoder="test_resnet",
    pretrained=False,
    size=32,
    optimizer=Optimiser("sgd", lr=0.01),
)
trainer = pl.Trainer(accelerator="cpu", max_steps=2, logger=False, enable_checkpointing=False, limit_val_batches=0)
trainer.fit(module, PairDataModule(root="train", batch_size=16, workers=0))
trainer.save_checkpoint("plain.ckpt")

scores = {}
for name, model in detector_models.items():
    detector = relood.fit("support", f"detectors/{name}", model, "vim:dim=8" if name == "vim" else name)
    scores[name] = [[prediction.score, prediction.p_value] for prediction in detector.score("test")]
Path("scores.json").write_text(json.dumps(scores))

for name in ("support", "test"):
    relood.embed(name, f"{name}.npz", "pairs", precision="float32")
relood.evaluate("pairs", detector=["resend", "knn"], support="support", test="test", out="results", precision="float32")
relood.r2("pairs", "train", pairs=60, out="results")


def train_in_this_process(run):
    """Avoid the seconds that a new process spends on imports."""
    relood.train(run.base, run.folder, overrides=run.settings)
    return 0


sweep._train_in_own_process = train_in_this_process
relood.sweep("sweep.yaml", "sweep")
