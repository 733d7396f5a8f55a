"""Find copies that are mirrored or rotated by right angles. Their features can differ, so only pixels are compared."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter
from torch import Tensor

from relood.data.readers.embeddings import is_embedding
from relood.data.samples import ImageList, PackedPaths
from relood.data.transforms import EvaluationTransform
from relood.data_quality.issues import IssueRecord, IssueType
from relood.data_quality.pixel_verification import BLUR_SIGMA, DESCRIPTOR_SIZE
from relood.detectors.neighbor_index import NeighborIndex, is_faiss_usable
from relood.features.options import ExtractionOptions
from relood.utils.device import get_default_device
from relood.utils.progress import create_progress_bar

# The size at which images are loaded. A JPEG that is decoded at a smaller scale is off center by a part of a pixel.
_LOAD_SIZE = 6 * DESCRIPTOR_SIZE
# A descriptor is divided by at least this norm, so that a blank image matches nothing.
_MIN_DESCRIPTOR_NORM = 16
# The number of cosine frequencies on each axis from which a search key is computed.
_KEY_FREQUENCY_COUNT = 12
# The number of nearest keys whose images are compared with an image. It exceeds the eight orientations of one image.
_CANDIDATE_COUNT = 16
# Above this many images, the search for candidates is approximate, and probes this many cells.
_MAX_EXACT_SEARCH_SIZE = 20_000
_PROBE_COUNT = 8
# The number of images that are compared with their candidates in one step.
_CHUNK_SIZE = 512
# A distance is 1 minus the correlation of two descriptors. This is the largest distance of a copy.
_MAX_DISTANCE = 0.1
# It must also be below this fraction of the distance without reorientation, which is small for symmetric objects, and
# of the distance to the last candidate, which is small if all images are alike.
_MAX_DISTANCE_RATIO = 0.25


def add_mirrored_copies(issues: list[IssueRecord], images: ImageList) -> list[IssueRecord]:
    """Return `issues` with the mirrored and rotated copies among `images` as near-duplicates.

    A pair in two classes is listed in both, and a pair in one class by its later image.
    """
    labels = images.labels
    cross_class_matches: dict[int, int] = {}
    same_class_matches: dict[int, int] = {}
    for first, second in find_mirrored_pairs(images.paths):
        if labels[first] == labels[second]:
            same_class_matches.setdefault(second, first)
        else:
            cross_class_matches.setdefault(first, second)
            cross_class_matches.setdefault(second, first)

    issues_by_index = {issue.image_index: issue for issue in issues}
    for index, match in sorted((same_class_matches | cross_class_matches).items()):
        issue = issues_by_index.get(index, IssueRecord(index, IssueType.NEAR_DUPLICATE, None, None))
        if issue.duplicate_index is None:
            issues_by_index[index] = issue._replace(duplicate_index=match)

    def is_same_class_duplicate(issue: IssueRecord) -> bool:
        is_duplicate = issue.issue_type == IssueType.NEAR_DUPLICATE
        return is_duplicate and labels[issue.image_index] == labels[issue.duplicate_index]

    return sorted(issues_by_index.values(), key=is_same_class_duplicate)


def find_mirrored_pairs(paths: PackedPaths) -> list[tuple[int, int]]:
    """Return the sorted pairs of ascending indices whose images match in another orientation.

    Embeddings and unreadable images are skipped.
    """
    indices, descriptors = _load_descriptors(paths)
    if len(indices) < 2:
        return []
    pairs: set[tuple[int, int]] = set()
    for queries, candidates in _iterate_candidates(descriptors):
        rows, columns = _match_candidates(descriptors[queries], descriptors[candidates]).nonzero().T
        matched_indices = indices[torch.stack([queries[rows], candidates[rows, columns]], 1)]
        pairs.update((min(pair), max(pair)) for pair in matched_indices.tolist() if pair[0] != pair[1])
    return sorted(pairs)


def _load_descriptors(paths: PackedPaths) -> tuple[Tensor, Tensor]:
    """Return the (n,) indices of the readable images, and their (n, 3, size, size) float16 descriptors."""
    image_indices = torch.tensor(
        [index for index, path in enumerate(paths) if not is_embedding(path)], dtype=torch.long
    )
    descriptors = torch.empty(len(image_indices), 3, DESCRIPTOR_SIZE, DESCRIPTOR_SIZE, dtype=torch.float16)
    if len(image_indices) == 0:
        return image_indices, descriptors
    is_readable = torch.zeros(len(image_indices), dtype=torch.bool)
    transform = EvaluationTransform("squash", _LOAD_SIZE)
    batches = ExtractionOptions().load_batches(paths.take(image_indices.numpy()), transform, get_default_device())
    with create_progress_bar() as progress:
        task = progress.add_task("Comparing pixels", total=len(image_indices))
        for batch in batches:
            if len(batch.indices):
                descriptors[batch.indices] = _compute_descriptors(batch.pixels).half()
                is_readable[batch.indices] = True
            progress.advance(task, len(batch.indices))
    if is_readable.all():
        return image_indices, descriptors
    return image_indices[is_readable], descriptors[is_readable]


def _compute_descriptors(pixels: Tensor) -> Tensor:
    """Compute high-pass filtered color thumbnails of unit norm from (n, 3, height, width) `pixels`."""
    thumbnails = F.adaptive_avg_pool2d(pixels.float(), DESCRIPTOR_SIZE)
    details = thumbnails - torch.from_numpy(gaussian_filter(thumbnails.numpy(), BLUR_SIGMA, axes=(2, 3)))
    return F.normalize(details.flatten(1), eps=_MIN_DESCRIPTOR_NORM).view(details.shape)


def _compute_search_keys(descriptors: Tensor) -> Tensor:
    """Compute unit vectors that are equal for all eight orientations of an image.

    A flip changes only the signs of the cosine transform's coefficients, and a transposition transposes them.
    """
    coefficients = dctn(descriptors.float().sum(1).numpy(), axes=(1, 2), norm="ortho")
    magnitudes = torch.from_numpy(np.abs(coefficients[:, :_KEY_FREQUENCY_COUNT, :_KEY_FREQUENCY_COUNT]))
    keys = magnitudes.maximum(magnitudes.mT).triu() + magnitudes.minimum(magnitudes.mT).tril(-1)
    return F.normalize(keys.flatten(1))


def _iterate_candidates(descriptors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of (m,) image indices, with the (m, candidates) indices of the images with the nearest keys."""
    image_count = len(descriptors)
    keys = torch.cat([_compute_search_keys(chunk) for chunk in descriptors.split(_CHUNK_SIZE)]).to(get_default_device())
    is_approximate = image_count > _MAX_EXACT_SEARCH_SIZE and is_faiss_usable()
    index = NeighborIndex(min(_CANDIDATE_COUNT, image_count), _PROBE_COUNT if is_approximate else None)
    index.store(keys)
    for queries in torch.arange(image_count).split(_CHUNK_SIZE):
        _, candidates = index(keys[queries])
        yield queries, candidates.cpu()


def _match_candidates(descriptors: Tensor, candidate_descriptors: Tensor) -> Tensor:
    """Return an (m, candidates) mask of the candidates that are a copy of their image in another orientation."""
    orientations = [
        flipped.rot90(turns, (2, 3)) for flipped in (descriptors, descriptors.flip(3)) for turns in range(4)
    ]
    correlations = torch.stack(orientations, 1).flatten(2).float() @ candidate_descriptors.flatten(2).float().mT
    distances = (1 - correlations).clamp(min=0)
    reference_distances = distances[:, 0]
    if distances.shape[2] == _CANDIDATE_COUNT:
        reference_distances = reference_distances.minimum(distances.amin(1).amax(1, keepdim=True))
    return distances[:, 1:].amin(1) < (_MAX_DISTANCE_RATIO * reference_distances).clamp(max=_MAX_DISTANCE)
