import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relood.data.episodes import QUERIES_PER_SIDE, EpisodeSamplingConfig, ImageSet, sample_episode
from relood.errors import UserError


def create_image_set(class_sizes_by_domain, offset=0):
    """Image n of a class in a domain has the index `offset + 1000 × class + 100 × domain + n`."""
    domains = [
        [offset + 1000 * label + 100 * domain + np.arange(size) for label, size in enumerate(class_sizes)]
        for domain, class_sizes in enumerate(class_sizes_by_domain)
    ]
    return ImageSet(domains, np.random.default_rng(0).normal(size=(len(domains[0]), 4)))


def get_classes(indices):
    return indices // 1000


def get_domains(indices):
    return indices // 100 % 10


@st.composite
def episodes(draw):
    """An episode from a small set with two domains, in which any class may be empty."""
    class_sizes = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=12)
    image_sets = class_sizes.map(np.transpose).map(create_image_set).filter(ImageSet.can_sample_episode)
    fraction = draw(st.sampled_from([0, 0.5, 1]))
    config = EpisodeSamplingConfig(fraction, fraction, fraction, fraction)
    return sample_episode([draw(image_sets)], config, np.random.default_rng(draw(st.integers(0, 99))))


@given(episodes())
def test_sample_episode_returns_known_then_unknown_queries(episode):
    is_known = np.isin(get_classes(episode.queries), get_classes(episode.support))
    assert is_known.tolist() == [True] * QUERIES_PER_SIDE + [False] * QUERIES_PER_SIDE


@given(episodes())
def test_sample_episode_excludes_support_from_queries_and_pool(episode):
    assert not np.isin([*episode.queries, *episode.pool], episode.support).any()


@given(episodes())
def test_sample_episode_gives_each_class_one_label(episode):
    classes = get_classes(episode.support)
    assert len(set(zip(classes, episode.labels, strict=True))) == len(set(classes))


@pytest.fixture(scope="module")
def default_episodes():
    image_sets = [create_image_set([[5] * 400]), create_image_set([[40] * 8] * 2, offset=10**6)]
    rng = np.random.default_rng(0)
    return [sample_episode(image_sets, EpisodeSamplingConfig(), rng) for _ in range(300)]


def test_sample_episode_varies_class_count(default_episodes):
    class_counts = [episode.labels.max() + 1 for episode in default_episodes]
    assert min(class_counts) == 1
    assert max(class_counts) > 150


def test_sample_episode_varies_shot_count(default_episodes):
    shot_counts = [np.bincount(episode.labels).max() for episode in default_episodes]
    assert min(shot_counts) == 1
    assert max(shot_counts) > 32


def test_sample_episode_merges_classes(default_episodes):
    assert any(len(set(get_classes(episode.support))) > episode.labels.max() + 1 for episode in default_episodes)


def test_sample_episode_crosses_domains(default_episodes):
    assert any(get_domains(episode.support[0]) != get_domains(episode.queries[0]) for episode in default_episodes)


def test_episode_sampling_config_rejects_fraction_above_one():
    with pytest.raises(UserError, match=r"data\.variety\.merged.*1\.5"):
        EpisodeSamplingConfig(merged=1.5)
