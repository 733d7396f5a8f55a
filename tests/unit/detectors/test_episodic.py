from importlib.resources import files

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from relood.detectors import Support, create_detector
from relood.models.episodic import PRETRAINED_HEAD_FILE, EpisodicHead
from tests.helpers.feature_clusters import TINY_MODEL_FEATURE_DIM, make_isotropic_task

random_tasks = given(
    class_sizes=st.lists(st.integers(1, 40), min_size=1, max_size=5), seed=st.integers(0, 99), adapt=st.booleans()
)


def make_pool(task, adapt):
    """Make unlabeled features near the queries, or an empty pool if not `adapt`."""
    noise = torch.randn(task.queries.shape, generator=torch.Generator().manual_seed(1))
    pool = task.queries + 0.5 * noise
    return pool if adapt else pool[:0]


@settings(max_examples=15)
@random_tasks
def test_auto_is_invariant_to_feature_basis_and_class_order(class_sizes, seed, adapt):
    task = make_isotropic_task(class_sizes, feature_dim=24, seed=seed)
    pool = make_pool(task, adapt)
    expected = task.fit_detector("auto").adapt(pool)(task.queries)

    rotation = torch.linalg.qr(torch.randn(24, 24, generator=torch.Generator().manual_seed(2))).Q
    detector = create_detector("auto").fit(Support(task.features @ rotation, -task.labels)).adapt(pool @ rotation)
    torch.testing.assert_close(detector(task.queries @ rotation), expected, atol=1e-3, rtol=0)


@settings(max_examples=15)
@random_tasks
def test_auto_scores_do_not_depend_on_batch(class_sizes, seed, adapt):
    task = make_isotropic_task(class_sizes, seed=seed)
    detector = task.fit_detector("auto").adapt(make_pool(task, adapt))
    individual_scores = torch.cat([detector(query[None]) for query in task.queries[:10]])
    torch.testing.assert_close(individual_scores, detector(task.queries)[:10], atol=1e-4, rtol=0)


def test_auto_equals_whitened_with_untrained_head(make_tiny_model):
    task = make_isotropic_task([4, 9], feature_dim=TINY_MODEL_FEATURE_DIM)
    model = make_tiny_model()
    model.episodic = EpisodicHead(8, outputs=2)
    expected = task.fit_detector("whitened", model)(task.queries)
    torch.testing.assert_close(task.fit_detector("auto", model)(task.queries), expected)


def test_auto_stores_32_vectors_for_large_class():
    class_count, feature_dim = 2, 200
    detector = make_isotropic_task([300] * class_count, feature_dim).fit_detector("auto")
    class_buffers = [
        buffer
        for buffer in detector.buffers()
        if buffer.ndim > 1 and len(buffer) == class_count and buffer.shape[-1] == feature_dim
    ]
    assert sum(buffer.numel() for buffer in class_buffers) == class_count * 32 * feature_dim


def test_pretrained_head_is_smaller_than_one_megabyte():
    assert len((files("relood.models") / PRETRAINED_HEAD_FILE).read_bytes()) < 1e6
