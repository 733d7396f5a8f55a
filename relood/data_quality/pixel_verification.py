"""Verify near-duplicates by their pixels. By features alone, images of two bicycles of one make are duplicates too."""

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.ndimage import gaussian_filter

from relood.data.decoding import UnreadableImageError, read_image
from relood.data.samples import ImageList
from relood.data_quality.issues import IssueRecord, IssueType

DESCRIPTOR_SIZE = 16
"""The width and height, in pixels, of the thumbnail from which a descriptor is computed."""

BLUR_SIGMA = 1.5
"""The standard deviation, in pixels, of the Gaussian blur that the high-pass filter subtracts."""

# The value of a constant element of every descriptor. It dominates in blank images, which then match each other.
_DESCRIPTOR_OFFSET = 16
# The minimum inner product of the descriptors of two near-duplicates.
_MIN_CORRELATION = 0.7
# The maximum number of previous images, and of images of other classes, that one image is compared with.
_MAX_CANDIDATES = 256


def group_duplicates(issues: list[IssueRecord]) -> list[list[int]]:
    """Group the images that `duplicate_index` connects into sorted lists of indices, the longest list first."""
    pairs = [(issue.image_index, issue.duplicate_index) for issue in issues if issue.duplicate_index is not None]
    disjoint_set = DisjointSet(index for pair in pairs for index in pair)
    for pair in pairs:
        disjoint_set.merge(*pair)
    duplicate_sets = [sorted(indices) for indices in disjoint_set.subsets()]
    return sorted(duplicate_sets, key=lambda indices: (-len(indices), indices[0]))


def verify_duplicates_by_pixels(issues: list[IssueRecord], images: ImageList) -> list[IssueRecord]:
    """Replace each `duplicate_index` with the best match by pixels, and drop near-duplicates that have no match."""
    matches: dict[int, int | None] = {}
    for indices in group_duplicates(issues):
        try:
            descriptors = np.stack([_compute_descriptor(images.paths[index]) for index in indices])
        except UnreadableImageError:  # precomputed embeddings have no pixels, so their duplicates stay unverified
            continue
        labels = images.labels[indices]
        for query, image_index in enumerate(indices):
            match = _find_best_match(descriptors, labels, query)
            matches[image_index] = None if match is None else indices[match]

    verified_issues = []
    for issue in issues:
        duplicate_index = matches.get(issue.image_index, issue.duplicate_index)
        if duplicate_index is not None or issue.issue_type != IssueType.NEAR_DUPLICATE:
            verified_issues.append(issue._replace(duplicate_index=duplicate_index))
    return verified_issues


def _find_best_match(descriptors: np.ndarray, labels: np.ndarray, query: int) -> int | None:
    """Find the descriptor that best matches the one at `query`: among those of other classes, or else previous ones."""
    other_class_indices = np.flatnonzero(labels != labels[query])[:_MAX_CANDIDATES]
    previous_indices = np.arange(max(0, query - _MAX_CANDIDATES), query)
    for candidates in (other_class_indices, previous_indices):
        correlations = descriptors[candidates] @ descriptors[query]
        if len(candidates) and correlations.max() >= _MIN_CORRELATION:
            return int(candidates[correlations.argmax()])
    return None


def _compute_descriptor(path: str) -> np.ndarray:
    """Compute a unit vector from a high-pass filtered thumbnail. Unfiltered, any two dark objects on white match."""
    image, _ = read_image(path, 2 * DESCRIPTOR_SIZE)
    thumbnail = image.convert("L").resize((DESCRIPTOR_SIZE, DESCRIPTOR_SIZE), Image.Resampling.BOX)
    pixels = np.asarray(thumbnail, np.float32)
    descriptor = np.append(pixels - gaussian_filter(pixels, BLUR_SIGMA), _DESCRIPTOR_OFFSET)
    return descriptor / np.linalg.norm(descriptor)
