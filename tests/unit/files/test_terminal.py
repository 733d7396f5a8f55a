import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relood.files import open_csv
from relood.files.terminal import EscapingStream, escape_control_characters


class Terminal(io.StringIO):
    def isatty(self):
        return True


@given(st.text(st.characters(max_codepoint=0x17F)))
def test_escape_control_characters_leaves_only_tabs(text):
    escaped = escape_control_characters(text)
    assert {character for character in escaped if unicodedata.category(character) == "Cc"} <= {"\t"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("café\t犬\n", "café\t犬\n"),
        ("\x1b[2J\r\x9b\u202e", r"\x1b[2J\r\x9b\u202e"),
        ("\x1b[1mheader\x1b[0m", "\x1b[1mheader\x1b[0m"),
        ("\x1b[1ma\x07\x1b[0m", r"\x1b[1ma\x07\x1b[0m"),
    ],
)
def test_escaping_stream_keeps_only_text_and_table_styles(text, expected):
    terminal = Terminal()
    EscapingStream(terminal).write(text)
    assert terminal.getvalue() == expected


@pytest.mark.parametrize(("stream_class", "expected"), [(Terminal, "a\\x1b\\nb\n"), (io.StringIO, '"a\x1b\nb"\n')])
def test_open_csv_escapes_control_characters_only_on_terminal(stream_class, expected):
    stream = stream_class()
    with open_csv(EscapingStream(stream)) as write_row:
        write_row(["a\x1b\nb"])
    assert stream.getvalue() == expected
