"""Escape control characters in output, so that a file or class name cannot move the cursor or forge a line."""

import re
from typing import IO, Any

# C0 except tab and line feed, DEL, C1, the line and paragraph separators, and the bidirectional overrides.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
_CONTROL_CHARACTER = re.compile(_CONTROL)
_CONTROL_CHARACTER_OR_LINE_FEED = re.compile(rf"{_CONTROL}|\n")
# Rich prints a table's header in bold and its title in italics. Such a span resets its own style.
_STYLED_SPAN_OR_CONTROL_CHARACTER = re.compile(rf"(?P<span>\x1b\[[13]m(?:(?!{_CONTROL}).)*\x1b\[0m)|{_CONTROL}")


def escape_control_characters(text: str, keep_line_feeds: bool = False) -> str:
    """Replace each control character except tab by its Python escape sequence."""
    pattern = _CONTROL_CHARACTER if keep_line_feeds else _CONTROL_CHARACTER_OR_LINE_FEED
    return pattern.sub(_escape_match, text)


class EscapingStream:
    """A text stream that escapes control characters, except tabs and line feeds, and otherwise acts as `stream`."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream
        self._pattern = _STYLED_SPAN_OR_CONTROL_CHARACTER if stream.isatty() else _CONTROL_CHARACTER

    def write(self, text: str) -> int:
        self.stream.write(self._pattern.sub(_escape_match, text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _escape_match(match: re.Match[str]) -> str:
    return match[0] if match.lastgroup == "span" else match[0].encode("unicode_escape").decode()
