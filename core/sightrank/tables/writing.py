"""Writes CSV in which users' text stays text when a spreadsheet opens it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from sightrank.storage.files import replacing
from sightrank.tables.formulas import guarded


@contextmanager
def csv_writer(path: Path, names: Sequence[str]) -> Iterator[Callable[[Sequence[pa.Array]], None]]:
    """Yields a function that appends columns. The file appears only if the block finishes."""
    options = pyarrow.csv.WriteOptions(include_header=False, batch_size=4096)
    compression = "gzip" if path.suffix == ".gz" else None
    with replacing(path) as scratch, pa.output_stream(scratch, compression) as file:

        def append(columns: Sequence[pa.Array]) -> None:
            pyarrow.csv.write_csv(pa.record_batch([*map(guarded, columns)], list(names)), file, options)

        append([pa.array([name]) for name in names])
        yield append
