"""The HTML page of `relood audit`. It shows a bounded number of issues, so it does not grow with the support set."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from relood.data.samples import ImageList
from relood.data_quality.issues import IssueRecord, IssueReport, IssueType
from relood.data_quality.pixel_verification import group_duplicates
from relood.rendering import create_page_file_type, write_page

AUDIT_PAGE_TYPE = create_page_file_type("audit")

_MAX_CARDS_PER_SECTION = 60
_MAX_IMAGES_PER_DUPLICATE_SET = 6
_MAX_TABLE_ROWS = 15


def write_audit_page(path: Path, images: ImageList, report: IssueReport) -> None:
    cross_class_sets, same_class_sets = [], []
    for indices in group_duplicates(report.issues):
        if len(set(images.labels[indices])) > 1:
            cross_class_sets.append(_put_one_of_each_class_first(indices, images.labels))
        else:
            same_class_sets.append(indices)
    write_page(
        path,
        "audit",
        paths=images.paths,
        labels=images.labels.tolist(),
        class_names=images.classes,
        class_sizes=images.indices_by_class.sizes.tolist(),
        representative_indices=report.representative_indices,
        outliers=[issue for issue in report.issues if issue.issue_type == IssueType.OUTLIER],
        label_errors=[issue for issue in report.issues if issue.issue_type == IssueType.LABEL_ERROR],
        cross_class_sets=cross_class_sets,
        same_class_sets=same_class_sets,
        issue_types=list(IssueType),
        counts_by_class=_count_issues_by_class(report.issues, images.labels),
        max_cards=_MAX_CARDS_PER_SECTION,
        max_images_per_set=_MAX_IMAGES_PER_DUPLICATE_SET,
        max_table_rows=_MAX_TABLE_ROWS,
    )


def _put_one_of_each_class_first(indices: list[int], labels: np.ndarray) -> list[int]:
    """Reorder a set of duplicates so that the images that are shown include each of its classes."""
    first_index_by_label = {labels[index]: index for index in reversed(indices)}
    return sorted(indices, key=lambda index: index != first_index_by_label[labels[index]])


def _count_issues_by_class(issues: list[IssueRecord], labels: np.ndarray) -> list[tuple[int, Counter[IssueType]]]:
    """Return the label and the issue counts of each class that has issues, in descending order of their total."""
    counts_by_label: dict[int, Counter[IssueType]] = defaultdict(Counter)
    for issue in issues:
        counts_by_label[int(labels[issue.image_index])][issue.issue_type] += 1
    return sorted(counts_by_label.items(), key=lambda item: -item[1].total())
