"""Exceptions and validation helpers for errors that the user can fix."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

# The `difflib` similarity from which a valid name is suggested as the correction of a typing error.
_MIN_SUGGESTION_SIMILARITY = 0.7
# Shells report a process that signal N terminated with the exit status 128 + N.
_SIGNAL_EXIT_STATUS_BASE = 128


class UserError(Exception):
    """Invalid input, described in one line with its remedy.

    The command line prints the message without a traceback, and exits with status 2.
    """


class Interrupted(BaseException):
    """A signal stopped the command, after its progress was saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.exit_status = _SIGNAL_EXIT_STATUS_BASE + signal


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def require_choice(category: str, name: object, choices: Collection[str]) -> None:
    """Raise UserError unless `name` is one of `choices`."""
    if not isinstance(name, str) or name not in choices:
        raise build_unknown_name_error(category, name, choices)


def build_unknown_name_error(category: str, name: object, choices: Iterable[str], remedy: str = "") -> UserError:
    """Build the error for a `name` that is not in `choices`.

    It suggests the closest choice. If none is close, it gives `remedy`, or by default lists all choices.
    """
    choices = list(choices)
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(str(name).casefold(), choices_by_casefold, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    if matches:
        return UserError(f"Unknown {category} '{name}'; did you mean '{choices_by_casefold[matches[0]]}'?")
    remedy = remedy or f"choose from {', '.join(choices)}"
    return UserError(f"Unknown {category} '{name}'; {remedy}.")


def summarize_error(error: BaseException) -> str:
    """Return the first line of an exception's message, without final punctuation, to quote in a `UserError`."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".:")
