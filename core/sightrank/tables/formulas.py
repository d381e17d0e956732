"""Keeps text from running as a spreadsheet formula: writing adds an apostrophe, and reading removes it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"'*[=+\-@\t\r]"
_NUMBER = r"^[+-]?([0-9]+[.,]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)?$"


def guarded(column: pa.Array) -> pa.Array:
    if not _any_starts_with(column, b"'=+-@\t\r"):
        return column
    encoded = pc.dictionary_encode(column)
    texts = encoded.dictionary
    escaped = pc.replace_substring_regex(texts, f"^({_FORMULA})", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, escaped).take(encoded.indices)


def unguarded(column: pa.Array) -> pa.Array:
    if not _any_starts_with(column, b"'"):
        return column
    return pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1", max_replacements=1)


def _any_starts_with(column: pa.Array, characters: bytes) -> bool:
    """Checks each cell's first byte, which spares nearly every column a regular expression."""
    if column.type != pa.string() or not column.buffers()[2]:
        return False
    _, offsets, content = column.buffers()
    starts = np.frombuffer(offsets, np.int32, len(column), 4 * column.offset)
    firsts = np.frombuffer(content, np.uint8).take(starts, mode="clip").tobytes()
    return any(character in firsts for character in characters)
