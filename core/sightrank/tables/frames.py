"""Writes a data frame as Parquet, so that it is read by the same rules as a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from sightrank.errors import Invalid
from sightrank.tables.sources import spelling


class Frame(Protocol):
    """A pandas or Polars data frame, an Arrow table, or anything else that gives an Arrow stream."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Data = str | os.PathLike[str] | Frame
"""A file, a folder or a glob, or a frame."""


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


@contextmanager
def located(data: Data, folder: Path, name: str, pictures: str | None = None) -> Iterator[str]:
    """Yields a path as it is, or that of a frame's copy in the folder. Errors call the copy `name`.

    The relative paths in a frame's column of `pictures` start at the working directory.
    """
    if isinstance(data, str | os.PathLike):
        yield os.fspath(data)
        return
    table, path = _as_table(data, name), folder / f"{spelling(name)}.parquet"
    for place, column in enumerate(table.column_names):
        if isinstance(pictures, str) and spelling(column) == spelling(pictures):
            paths = [
                (text := str(each or "").strip()) and str(Path.cwd() / text)
                for each in table[place].to_pylist()
            ]
            table = table.set_column(place, column, pa.array(paths, pa.string()))
    try:
        writable = pa.schema(field.with_type(_writable(field.type)) for field in table.schema)
        pq.write_table(table.cast(writable), path, compression="lz4")
    except pa.ArrowException as error:
        raise Invalid(f"{name} has a column that cannot be read: {error}") from None
    try:
        yield str(path)
    except Invalid as error:
        error.args = (str(error).replace(str(path), name),)
        raise


def _writable(kind: pa.DataType) -> pa.DataType:
    """Parquet's writer refuses categories whose values are string views, as those of Polars are."""
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return pa.dictionary(kind.index_type, pa.large_string())
    return pa.large_list(_writable(kind.value_type)) if pa.types.is_large_list(kind) else kind


def _as_table(frame: Any, name: str) -> pa.Table:
    if not hasattr(frame, "__arrow_c_stream__"):
        hint = "; call .collect() first" if hasattr(frame, "collect") else ""
        raise Invalid(
            f"{name} must be a path, or a pandas, Polars or Arrow frame, not {type(frame).__name__}{hint}"
        )
    try:
        table = _from_pandas(frame) if hasattr(frame, "iloc") and frame.ndim == 2 else pa.table(frame)
    except pa.ArrowException as error:
        raise Invalid(f"{name} is not a table: {error}") from None
    if not (folded := [column.casefold() for column in table.column_names]):
        raise Invalid(f"{name} has no columns")
    for column in table.column_names:
        if folded.count(column.casefold()) > 1:
            raise Invalid(f"{name} has two columns named {column!r}; rename one")
    return table


def _from_pandas(frame: Any) -> pa.Table:
    """A named index counts as a column. One of mixed types, or of pandas' own, becomes text."""

    def array(series: Any) -> pa.Array:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            values = pa.array(series, from_pandas=True)
            if not isinstance(getattr(values.type, "value_type", values.type), pa.BaseExtensionType):
                return values
        texts = (None if gap else _text(value) for value, gap in zip(series, series.isna(), strict=True))
        return pa.array(texts, pa.string())

    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in levels)]
    return pa.table([array(series) for _, series in columns], [str(name) for name, _ in columns])


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return "|".join(map(_text, value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
