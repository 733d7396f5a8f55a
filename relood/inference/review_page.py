"""The review page of `relood score --html`. Its size and memory use are bounded, however many images are scored."""

import heapq
import pickle
import random
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relood.data.sources import load_image_list
from relood.errors import UserError, require
from relood.files import StrPath
from relood.inference.clustering import Clustering, cluster_rejected_images
from relood.inference.fitted_detector import FittedDetector
from relood.inference.predictions import Prediction, PredictionSummary
from relood.inference.predictor import PredictionWithFeature
from relood.rendering import write_page

# The size of the uniform sample of rejected images that is clustered.
_MAX_REJECTED_SAMPLE = 3000
# Predictions and features are buffered in memory up to this size, and beyond it in a temporary file.
_MAX_BUFFERED_BYTES = 32 << 20
# The maximum length of each list on the page.
_MAX_CLUSTERS = 24
_MAX_CARDS_PER_CLUSTER = 12
_MAX_UNCLUSTERED_CARDS = 48
_MAX_BORDERLINE_CARDS = 24
_MAX_UNREADABLE_FILES = 50
_MAX_CLASS_ROWS = 50


class _Candidate(NamedTuple):
    """An image that the page may show. Candidates compare by `priority`, then by their unique input position."""

    priority: float
    position: int
    prediction: Prediction
    feature: Tensor


class _Card(NamedTuple):
    prediction: Prediction
    runner_up_class: str | None


class _Section(NamedTuple):
    """`image_count` includes the images without a card."""

    image_count: int
    cards: list[_Card]


class ReviewPage:
    """Clusters the rejected images, and renders them and the borderline images.

    Args:
        fitted: The detector that makes the predictions.
        path: The validated output path.
        support: The image set from which an example of each class is shown, if any.
        images: The inputs that are scored, which are read again for their thumbnails.
    """

    def __init__(self, fitted: FittedDetector, path: Path, support: StrPath | None, images: object = None) -> None:
        self.fitted = fitted
        self.path = path
        self._sources = (support, images)  # an in-memory source's paths are readable only while it is referenced
        self.class_examples = _select_class_examples(support, fitted.classes) if support else {}
        self._rejected_heap: list[_Candidate] = []
        self._borderline_heap: list[_Candidate] = []
        self._unreadable: list[Prediction] = []
        self._rng = random.Random(0)
        self._rejected_sample: list[_Candidate] = []
        self._clusters: list[np.ndarray] = []
        self._cluster_sizes: Counter[int | None] = Counter()

    def collect(self, scored_images: Iterable[PredictionWithFeature]) -> Iterator[Prediction]:
        """Consume all of `scored_images`, and then yield their predictions in order, each with its `cluster`."""
        with tempfile.SpooledTemporaryFile(_MAX_BUFFERED_BYTES) as buffer:
            image_count = 0
            for prediction, feature in scored_images:
                self._add_candidate(image_count, prediction, feature)
                is_rejected = feature is not None and not prediction.known
                _buffer_prediction(buffer, prediction, feature if is_rejected else None)
                image_count += 1

            clustering = self._cluster_sample()
            cluster_by_position = dict.fromkeys(candidate.position for candidate in self._rejected_sample)
            for cluster_index, members in enumerate(clustering.clusters):
                cluster_by_position |= {self._rejected_sample[member].position: cluster_index for member in members}

            buffer.seek(0)
            for position in range(image_count):
                prediction, rejected_feature = pickle.load(buffer)
                if rejected_feature is not None:
                    if position in cluster_by_position:
                        index = cluster_by_position[position]
                    else:
                        index = clustering.find_cluster(torch.tensor(rejected_feature))
                    if index is not None and index < _MAX_CLUSTERS:
                        prediction = replace(prediction, cluster=index + 1)
                    self._cluster_sizes[prediction.cluster] += 1
                yield prediction

    def _add_candidate(self, position: int, prediction: Prediction, feature: Tensor | None) -> None:
        """Consider one image for the page. `feature` is None if the image is unreadable."""
        if not prediction.path:
            prediction = replace(prediction, path=f"image {position}")
        if feature is None:
            if len(self._unreadable) < _MAX_UNREADABLE_FILES:
                self._unreadable.append(prediction)
        elif prediction.known:
            candidate = _Candidate(-prediction.score, position, prediction, feature)
            _push_bounded(self._borderline_heap, candidate, _MAX_BORDERLINE_CARDS)
        else:
            # Keeping the highest random priorities is reservoir sampling.
            candidate = _Candidate(self._rng.random(), position, prediction, feature)
            _push_bounded(self._rejected_heap, candidate, _MAX_REJECTED_SAMPLE)

    def _cluster_sample(self) -> Clustering:
        self._rejected_sample = sorted(self._rejected_heap, key=lambda candidate: candidate.prediction.score)
        features = _stack_features(self._rejected_sample).cpu() if self._rejected_sample else torch.empty(0)
        clustering = cluster_rejected_images(features, self.fitted.feature_bank)
        self._clusters = clustering.clusters[:_MAX_CLUSTERS]
        return clustering

    def write(self, summary: PredictionSummary) -> None:
        """Write the page, once the iterator from `collect` has ended."""
        rejected = self._rejected_sample
        unclustered = np.setdiff1d(np.arange(len(rejected)), [index for members in self._clusters for index in members])

        def create_section(cluster: int | None, indices: np.ndarray, max_cards: int) -> _Section:
            cards = self._create_cards([rejected[index] for index in indices[:max_cards]])
            return _Section(self._cluster_sizes[cluster], cards)

        class_totals = summary.rejected + summary.accepted
        classes = sorted(class_totals, key=lambda name: (-summary.rejected[name], -class_totals[name]))
        write_page(
            self.path,
            "score",
            summary=summary,
            acceptance_rate=self.fitted.metadata["asked_acceptance"],
            clusters=[
                create_section(cluster, members, _MAX_CARDS_PER_CLUSTER)
                for cluster, members in enumerate(self._clusters, start=1)
            ],
            unclustered=create_section(None, unclustered, _MAX_UNCLUSTERED_CARDS),
            borderline_cards=self._create_cards(sorted(self._borderline_heap, reverse=True)),
            unreadable=self._unreadable,
            class_examples=self.class_examples,
            classes=classes[:_MAX_CLASS_ROWS],
            omitted_class_count=len(classes[_MAX_CLASS_ROWS:]),
        )

    @torch.no_grad()
    def _create_cards(self, candidates: Sequence[_Candidate]) -> list[_Card]:
        if not candidates:
            return []
        class_scores = self.fitted.detector.compute_class_scores(_stack_features(candidates))
        if class_scores is None or class_scores.shape[1] < 2:
            return [_Card(candidate.prediction, None) for candidate in candidates]
        runner_up_labels = class_scores.topk(2).indices[:, 1].tolist()
        return [
            _Card(candidate.prediction, self.fitted.classes[label])
            for candidate, label in zip(candidates, runner_up_labels, strict=True)
        ]


def _buffer_prediction(buffer: IO[bytes], prediction: Prediction, feature: Tensor | None) -> None:
    try:
        pickle.dump((prediction, None if feature is None else feature.cpu().numpy()), buffer)
    except OSError as error:
        raise UserError(
            f"Cannot buffer the predictions for `html` in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a directory with free space."
        ) from error


def _push_bounded(heap: list[_Candidate], candidate: _Candidate, max_size: int) -> None:
    """Add `candidate` to a min-heap that keeps the `max_size` highest priorities."""
    is_full = len(heap) >= max_size
    if is_full and candidate.priority <= heap[0].priority:
        return
    candidate = candidate._replace(feature=candidate.feature.clone())  # a tensor view would keep its batch alive
    if is_full:
        heapq.heapreplace(heap, candidate)
    else:
        heapq.heappush(heap, candidate)


def _stack_features(candidates: Sequence[_Candidate]) -> Tensor:
    return torch.stack([candidate.feature for candidate in candidates])


def _select_class_examples(support: StrPath, classes: list[str]) -> dict[str, str]:
    """Return the path of the middle image of each of `classes` that `support` contains."""
    images = load_image_list(support)
    detector_labels = images.map_labels(classes)
    examples = {}
    for support_label in range(len(images.classes)):
        indices = images.indices_by_class[support_label]
        detector_label = detector_labels[indices[0]]
        if detector_label >= 0:
            examples[classes[detector_label]] = images.paths[indices[len(indices) // 2]]
    require(examples, f"`support` must contain one of the detector's classes, such as '{classes[0]}', got {support}.")
    return examples
