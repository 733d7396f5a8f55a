import numpy as np
import pytest

import relood
from relood import UserError


@pytest.fixture(scope="module")
def support_embeddings(color_dataset, make_tiny_model):
    return relood.embed(color_dataset / "support", model=make_tiny_model())


@pytest.fixture(scope="module")
def detector(support_embeddings):
    return relood.fit(support_embeddings)


@pytest.fixture(scope="module", params=["other weights", "other dimension", "images"])
def incompatible_input(request, color_dataset, make_tiny_model):
    """A test set that cannot be compared with `support_embeddings`, and the pattern of its error."""
    if request.param == "images":
        return color_dataset / "test", r"test/ant/0\.png.*`model`"
    embeddings = relood.embed(color_dataset / "test", model=make_tiny_model(seed=1))
    if request.param == "other weights":
        return embeddings, "other weights"
    return embeddings | {"features": np.tile(embeddings["features"], 2)}, "192.*96"


def test_score_rejects_incompatible_input(detector, incompatible_input):
    test, pattern = incompatible_input
    with pytest.raises(UserError, match=pattern):
        detector.score(test)


def test_evaluate_rejects_incompatible_input(support_embeddings, incompatible_input):
    test, pattern = incompatible_input
    with pytest.raises(UserError, match=pattern):
        relood.evaluate(support=support_embeddings, test=test)
