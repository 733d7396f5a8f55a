import pytest

from relood import UserError
from tests.helpers.feature_clusters import TINY_MODEL_FEATURE_DIM, make_anisotropic_task


@pytest.mark.parametrize(
    ("spec", "message"),
    [("vim:dim=96", "`dim`.*feature dimension 96, got 96"), ("vim", "`dim`.* 12 support images, got 48")],
    ids=["not below feature dimension", "not below support size"],
)
def test_vim_rejects_oversized_subspace(spec, message, make_tiny_model):
    task = make_anisotropic_task(class_count=3, class_size=4, feature_dim=TINY_MODEL_FEATURE_DIM)
    with pytest.raises(UserError, match=message):
        task.fit_detector(spec, make_tiny_model())
