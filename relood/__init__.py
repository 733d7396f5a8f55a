"""Relational pre-training and fine-tuning-free out-of-distribution detection.

Each command is a function of this package. Functions are imported on first use, because importing torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relood.errors import UserError as UserError

__version__ = "0.2.0"

_FUNCTION_MODULES = {
    "audit": "data_quality.audit",
    "calibrate": "fitting.calibrate",
    "check": "data.public",
    "demo": "workflows.demo",
    "embed": "features.embed",
    "evaluate": "evaluation.evaluate",
    "export": "inference.onnx_export",
    "fit": "fitting.fit",
    "load": "inference.loading",
    "load_model": "models.loading",
    "make_suite": "data.suite_generator",
    "prepare": "data.public",
    "r2": "evaluation.class_separation",
    "report": "reports.report",
    "score": "inference.score",
    "shrink": "data.shrink",
    "sweep": "workflows.sweep",
    "train": "training.train",
}

if TYPE_CHECKING:
    from relood.data.public import check as check
    from relood.data.public import prepare as prepare
    from relood.data.shrink import shrink as shrink
    from relood.data.suite_generator import make_suite as make_suite
    from relood.data_quality.audit import audit as audit
    from relood.evaluation.class_separation import r2 as r2
    from relood.evaluation.evaluate import evaluate as evaluate
    from relood.features.embed import embed as embed
    from relood.fitting.calibrate import calibrate as calibrate
    from relood.fitting.fit import fit as fit
    from relood.inference.loading import load as load
    from relood.inference.onnx_export import export as export
    from relood.inference.score import score as score
    from relood.models.loading import load_model as load_model
    from relood.reports.report import report as report
    from relood.training.train import train as train
    from relood.workflows.demo import demo as demo
    from relood.workflows.sweep import sweep as sweep


def __getattr__(name: str) -> Any:
    if name not in _FUNCTION_MODULES:
        raise AttributeError(f"module 'relood' has no attribute {name!r}")
    return getattr(import_module(f"relood.{_FUNCTION_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return ["UserError", *_FUNCTION_MODULES]
