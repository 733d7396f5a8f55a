"""The names that the manual shows, and the docstrings that its API reference is built from."""

import inspect
import pkgutil

import docstring_parser
import pytest

import relood
from relood.utils.imports import get_parameters

FUNCTION_NAMES = [name for name in dir(relood) if name.islower()]
DOCUMENTED_NAMES = {
    "relood": "audit calibrate check demo embed evaluate export fit load load_model prepare r2 report score sweep "
    "train UserError",
    "relood.data.public": "open_benchmark",
    "relood.detectors": "Detector NearestClass Support create_detector",
    "relood.evaluation.datamodule": "EvaluationDataModule",
    "relood.evaluation.results": "Results",
    "relood.losses": "BCE CompressedMSE Focal Hinge SCE",
    "relood.training": "Objective PairDataModule PairModule",
}


@pytest.mark.parametrize(
    "path", [f"{module}:{name}" for module, names in DOCUMENTED_NAMES.items() for name in names.split()]
)
def test_documented_name_keeps_import_path(path):
    assert callable(pkgutil.resolve_name(path))


def test_no_module_shadows_function():
    module_names = {module.name for module in pkgutil.iter_modules(relood.__path__)}
    assert "training" in module_names and module_names.isdisjoint(FUNCTION_NAMES)


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_function_docstring_lists_parameters_return_value_and_errors(name):
    function = getattr(relood, name)
    docstring = docstring_parser.parse(inspect.getdoc(function), docstring_parser.Style.GOOGLE)
    assert [parameter.arg_name.lstrip("*") for parameter in docstring.params] == list(get_parameters(function))
    assert docstring.returns and docstring.raises
