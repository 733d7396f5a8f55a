"""The performance that `fit` estimates from the support set, and its description."""

from collections.abc import Sequence
from typing import NamedTuple

# A class is listed if its expected acceptance rate is this far below the requested one: under 85% for 95%.
_ACCEPTANCE_MARGIN = 0.1
_MAX_LISTED_CONFUSIONS = 5
_MAX_LISTED_CLASSES = 20


class ClassConfusion(NamedTuple):
    """Two class names, and the `fraction` of their held-out images that are predicted as the other class."""

    classes: tuple[str, str]
    fraction: float


class PerformanceEstimate(NamedTuple):
    """A detector's expected performance at its stored threshold, estimated by cross-validation on its support set.

    It applies to the support set's domain, and to unknown classes that differ from the support classes as much as those
    differ from each other. A value is None if the support set or the detector cannot provide it.

    Attributes:
        auroc: The expected AUROC.
        unknown_accepted: The expected fraction of unknown images that the threshold accepts.
        accuracy: The fraction of held-out images whose predicted class is their label.
        confusions: The pairs of classes that are confused, the most confused first.
        class_acceptance: The expected acceptance rate of each support class.
    """

    auroc: float | None
    unknown_accepted: float | None
    accuracy: float | None
    confusions: list[ClassConfusion]
    class_acceptance: dict[str, float]

    def describe(self, accept: float) -> list[str]:
        """Format the estimate as lines of text, for a detector whose requested acceptance rate is `accept`."""
        lines = []
        if self.auroc is not None:
            lines.append(
                f"In this domain, against new classes as similar as yours, expect an AUROC near {self.auroc:.2f} "
                f"and roughly {self.unknown_accepted:.0%} of their images to be accepted as known."
            )
        if self.accuracy is not None:
            lines.append(f"Class accuracy on held-out images (leave-one-out, in 20 folds): {self.accuracy:.1%}.")
        if self.confusions:
            pairs = [f"{first} and {second} ({fraction:.0%})" for (first, second), fraction in self.confusions]
            lines.append(f"Confused classes: {format_list(pairs, _MAX_LISTED_CONFUSIONS, '; ')}.")
        min_rate = accept - _ACCEPTANCE_MARGIN
        rates = sorted(self.class_acceptance.items(), key=lambda item: item[1])
        if classes := [f"{name} ({rate:.0%})" for name, rate in rates if rate < min_rate]:
            lines.append(
                f"Classes whose expected acceptance is under {min_rate:.0%}: {format_list(classes)}; "
                "add images of them."
            )
        return lines


def format_list(items: Sequence[str], max_count: int = _MAX_LISTED_CLASSES, separator: str = ", ") -> str:
    """Join the first `max_count` of `items`, and count the rest."""
    omitted_count = len(items) - max_count
    return separator.join([*items[:max_count], f"{omitted_count:,} more"] if omitted_count > 0 else items)
