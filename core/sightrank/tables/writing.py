"""Writes CSV in which users' text stays text when a spreadsheet opens it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sightrank.storage.files import replacing

GUARD = r"'*[=+\-@\t\r]"
"""A cell that starts like this gains an apostrophe, unless it is a number. Reading takes it off again."""

_NUMBER = r"^[+-]?([0-9]+[.,]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)?$"
_SUSPECT = np.zeros(256, bool)
_SUSPECT[list(b"'=+-@\t\r")] = True


def _guarded(column: pa.Array) -> pa.Array:
    if column.type != pa.string() or not column.buffers()[2]:
        return column
    _, offsets, content = column.buffers()
    starts = np.frombuffer(offsets, np.int32, len(column), 4 * column.offset)
    if not _SUSPECT[np.frombuffer(content, np.uint8).take(starts, mode="clip")].any():
        return column
    values = pc.dictionary_encode(column)
    guarded = pc.replace_substring_regex(values.dictionary, f"^({GUARD})", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(values.dictionary, _NUMBER), values.dictionary, guarded).take(
        values.indices
    )


@contextmanager
def csv_writer(path: Path, names: Sequence[str]) -> Iterator[Callable[[Sequence[pa.Array]], None]]:
    """Yields a function that appends columns. The file appears only if the block finishes."""
    options = pyarrow.csv.WriteOptions(include_header=False, batch_size=4096)
    compression = "gzip" if path.suffix == ".gz" else None
    with replacing(path) as scratch, pa.output_stream(scratch, compression) as file:

        def append(columns: Sequence[pa.Array]) -> None:
            pyarrow.csv.write_csv(pa.record_batch([*map(_guarded, columns)], list(names)), file, options)

        append([pa.array([name]) for name in names])
        yield append
