"""What a label's text means: a class, a number, or a placeholder for a missing or unknown class."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import MAX_PREC, Context, Decimal

from relood.errors import require

# `2`, `02`, `2.0` and `2,0`, or `2.00E+00` as spreadsheets and numpy.savetxt write it.
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]0*)?|-?\d(?:\.\d+)?E\+\d\d", re.IGNORECASE)
# What pandas, R, databases, spreadsheets and annotation tools write for no label. `Na` and `none` can be classes.
_MISSING_LABEL = re.compile(
    r"[\W_]*(?:None|NA|na|NaT|N\.A|(?i:nan|null|nil|n/a|undefined|tbd|todo"
    r"|(?:no|missing|without)[ _-]?(?:label|class|category|tag)s?"
    r"|(?:un|not[ _-]?)(?:labell?ed|annotated|assigned|classified|categori[sz]ed|sorted|specified|tagged)))[\W_]*"
    r"|[-?–—]|\?{2,}|--+|\\N|#(?:VALUE!|REF!|NAME\?)|\s*"
)
_UNKNOWN_LABEL = re.compile(r"[\W_]*(?:unknowns?|unk|none|ood|out[ _-]of[ _-]distribution)[\W_]*", re.IGNORECASE)
_NEGATIVE_INTEGER = re.compile(r"[-−]0*[1-9]\d*")
_NEGATIVE_SENTINEL = re.compile(r"[-−](?:1|100|99+)")

_legacy_labels = ContextVar("legacy_labels", default=False)


def find_missing_labels(names: Collection[str]) -> list[str]:
    """Return the `names`, such as `NaN` or `no_label`, that stand for no label. Beside `+`, `-` is a class."""
    return [name for name in names if _MISSING_LABEL.fullmatch(name) and not (name == "-" and "+" in names)]


def is_negative_label(name: str) -> bool:
    return bool(_NEGATIVE_INTEGER.fullmatch(normalize_number(name)))


def find_unknown_labels(names: Collection[str]) -> list[str]:
    """Return the `names`, such as `-1` or `unknown`, that stand for any class outside the known ones.

    Several negative numbers other than the usual sentinels are a scale, such as angles.
    """
    negatives = list(filter(is_negative_label, names))
    if len(negatives) > 1:
        negatives = [name for name in negatives if _NEGATIVE_SENTINEL.fullmatch(normalize_number(name))]
    return [*negatives, *filter(_UNKNOWN_LABEL.fullmatch, names)]


def normalize_number(label: str) -> str:
    """Write a number such as `02`, `2.0` or `2.00E+00` as `2`, and return any other label unchanged."""
    if not _NUMBER.fullmatch(label):
        return label
    return f"{Decimal(label.replace(',', '.')).normalize(Context(MAX_PREC)):f}"


def select_number_spellings(labels: Collection[str], source: object, require_labels: bool) -> dict[str, str]:
    """Return the spelling in `labels` of each normalized number that a class name must preserve, such as `000731`.

    If all labels are integers, `2.0` is a float column's `2`, and is not preserved.

    Raises:
        UserError: With `require_labels`, if two labels differ only in leading zeros.
    """
    if uses_legacy_labels():
        return {}
    numbers = {label: normalize_number(label) for label in sorted(labels) if label}
    spellings: dict[str, str] = {}
    for label in filter(str.isdecimal, numbers):
        first_spelling = spellings.setdefault(numbers[label], label)
        require(
            first_spelling == label or not require_labels,
            f"{source} has the labels '{first_spelling}' and '{label}', which differ only in leading zeros; "
            "use one spelling for one class, or distinct names for two.",
        )
    are_integers = all(number.removeprefix("-").isdecimal() for number in numbers.values())
    for label, number in numbers.items():
        if not are_integers or label.removeprefix("+").isdecimal():
            spellings.setdefault(number, label)
    return {number: label for number, label in spellings.items() if number != label}


def uses_legacy_labels() -> bool:
    return _legacy_labels.get()


@contextmanager
def use_legacy_labels(enabled: bool = True) -> Iterator[None]:
    """Read sources as releases up to 0.2.0 did, so that their runs resume on the images that they started on.

    Split columns are ignored, placeholders are classes, and numbers are normalized.
    """
    with _legacy_labels.set(enabled):
        yield
