"""Bytes to text, and text that is safe to store."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerneltui.records.errors import InputError
from kerneltui.text import decode_source, scrub


def test_paths_leave_a_message_and_arithmetic_stays():
    assert scrub("\x1b[1m/home/a.b/x/cuda.h(3): a/b/c + n /2/k /* x */") == "cuda.h(3): a/b/c + n /2/k /* x */"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(encoding, line_end):
    text = "Use 2×2 tiles — 5 µs\nthen prefetch\n"
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    assert decode_source((mark + text).replace("\n", line_end).encode(encoding), "hint") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_is_empty_text_and_no_warning(encoding, caplog):
    assert (decode_source("".encode(encoding), "settings.toml"), caplog.text) == ("", "")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf_8_is_never_taken_for_anything_else(text):
    assert decode_source(text.encode(), "hint") == text


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\x89PNG\0\0", "not a text file"), (b"a" * 1_000_001, "over 1 MB")], ids="ab"
)
def test_what_is_not_text_is_refused_by_name(data, cause):
    with pytest.raises(InputError, match=f"hint is {cause}"):
        decode_source(data, "hint")
