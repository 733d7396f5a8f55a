"""Small modules and Trainers, readers of run directories, and reference implementations of the validation metrics."""

import csv
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_distances

from relood.data.samplers import sample_anchor_pairs
from relood.data.transforms import EvaluationTransform
from relood.losses import Focal
from relood.models.relation import HeadShape
from relood.training import ClassifierModule, ContrastiveModule, OptimizerConfig, PairModule, StyleModule

TINY_ENCODER = {"encoder": "test_resnet", "pretrained": False, "size": 32}
TINY_HEAD = HeadShape(16, 1, 2, 8, init_std=0.3)
TINY_HEAD_OVERRIDES = {"model.head": {"width": 16, "depth": 1, "heads": 2, "embedding": 8, "init_std": 0.3}}
CONSTANT_SCHEDULE = {"model.optimizer.schedule": "constant", "model.optimizer.warmup": 0}
NO_VALIDATION = {"trainer.limit_val_batches": 0}

_ADAMW = OptimizerConfig("adamw", lr=0.003, warmup=0)
MODULE_FACTORIES = {
    "pairs": lambda: PairModule(Focal(2, "SCE"), TINY_HEAD, replay=16, optimizer=_ADAMW, **TINY_ENCODER),
    "classifier": lambda: ClassifierModule(cutmix=1.0, optimizer=_ADAMW, **TINY_ENCODER),
    "contrastive": lambda: ContrastiveModule(rotations=True, optimizer=_ADAMW, **TINY_ENCODER),
    "tuned": lambda: StyleModule(optimizer=_ADAMW, **TINY_ENCODER),
    "mapped": lambda: StyleModule(optimizer=_ADAMW, **TINY_ENCODER | {"encoder": "test_vit"}),
}


def create_trainer(**options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(**defaults | options)


def build_callback_config(class_name, **init_args):
    return {"class_path": f"pytorch_lightning.callbacks.{class_name}", "init_args": init_args}


def format_flags(overrides):
    return [f"--{key}={value}" for key, value in overrides.items()]


def read_metrics(directory):
    with Path(directory, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def read_metric_by_step(directory, name):
    return {int(row["step"]): float(row[name]) for row in read_metrics(directory) if row[name]}


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def load_weights(directory):
    return torch.load(Path(directory, "last.ckpt"), weights_only=True)["state_dict"]


def list_changed_submodules(initial_weights, final_weights):
    """Return the names of the model's direct submodules whose weights differ."""
    return {key.split(".")[1] for key in initial_weights if not torch.equal(initial_weights[key], final_weights[key])}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def load_pixels(paths, size=32):
    transform = EvaluationTransform("squash", size)
    return torch.stack([transform(Image.open(path)) for path in paths])


@torch.no_grad()
def compute_reference_metrics(model, images):
    """Compute the validation metrics of `model` on `images` with scikit-learn and from their definitions."""
    features = model.eval()(load_pixels(images.paths))
    pairs = sample_anchor_pairs(images, 6000, np.random.default_rng(0))
    is_same = np.equal(*images.labels[pairs].T)
    metrics = {"cosine_auroc": roc_auc_score(is_same, F.cosine_similarity(*features[pairs].unbind(1)))}
    if model.classifier is not None:
        metrics["accuracy"] = np.mean(model.classifier(features).argmax(1).numpy() == images.labels)
    if model.relation is None:
        return metrics | {"r2": _compute_r2(features, images.labels)}

    scores, embeddings = model.relation(features, torch.tensor(pairs))
    if scores.ndim == 2:  # the first of two outputs is that of the same-class label
        scores = scores[:, 0] - scores[:, 1]
    scores = scores.numpy()
    return metrics | {
        "pair_auroc": roc_auc_score(is_same, scores),
        "pair_accuracy": ((scores[is_same] > 0).mean() + (scores[~is_same] <= 0).mean()) / 2,
        "r2": _compute_r2(embeddings, is_same),
    }


def _compute_r2(embeddings, labels):
    classes = [embeddings.double().numpy()[labels == label] for label in np.unique(labels)]
    distances = np.array([[cosine_distances(first, second).mean() for first in classes] for second in classes])
    return 1 - distances.diagonal().mean() / distances.mean()
