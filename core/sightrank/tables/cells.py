"""The SQL that reads a cell as each kind of value, and says when it cannot."""

from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sightrank.limits import MAX_COUNT, MAX_DAY_NUMBER, MAX_ID_LENGTH, MAX_NUMBER
from sightrank.tables import sql
from sightrank.tables.formulas import unguarded
from sightrank.tables.sources import THOUSANDS, Source

Kind = Literal["id", "text", "list", "number", "label", "count", "weight", "time", "moment"]

SQL_TYPES: dict[Kind, str] = {
    "id": "VARCHAR",
    "text": "VARCHAR",
    "list": "VARCHAR[]",
    "number": "DOUBLE",
    "label": "BOOLEAN",
    "count": "DOUBLE",
    "weight": "DOUBLE",
    "time": "DOUBLE",
    "moment": "DOUBLE",
}


PLAUSIBLE_TIMES = (1e8, 4.2e9)
"""Epoch seconds from 1973 to 2103."""


class Cell(NamedTuple):
    value: str
    is_bad: str = "false"
    expected: str = ""


def cell(source: Source, column: str, kind: Kind) -> Cell:
    text = source.text(column)
    if kind == "text" or (kind == "list" and source.delimiter):
        return Cell(text)
    if kind == "list":
        return Cell(source.items(column) or f"split({text}, '|')")
    if kind == "id":
        text = f"trim({text}, ' \t\r\u00a0')"
        is_bad = f"coalesce(length({text}), 0) NOT BETWEEN 1 AND {MAX_ID_LENGTH} OR contains({text}, chr(0))"
        return Cell(text, is_bad, f"an ID of 1 to {MAX_ID_LENGTH} characters")
    number = _number(source, column, text)
    missing = f"lower(trim(coalesce({text}, ''))) IN ('', 'na', 'n/a', '#n/a', 'nan', 'nat', 'null', 'none')"
    if kind in ("number", "moment") and source.is_built and source.types[column] == "DOUBLE":
        return Cell(sql.name(column))  # here NaN means that the ad had no value, and null is unknown
    if kind == "number":
        value = f"CASE WHEN abs({number}) <= {MAX_NUMBER} THEN {number} END"
        expected = "a number such as 1234.5, with no unit and no mark between thousands"
        return Cell(value, f"{value} IS NULL AND NOT {missing}", expected)
    if kind == "label":
        numeric = f"CASE {number} WHEN 1 THEN true WHEN 0 THEN false END"
        value = f"coalesce(TRY_CAST({text} AS BOOLEAN), TRY_CAST(trim({text}) AS BOOLEAN), {numeric})"
        return Cell(value, f"{value} IS NULL", "a click label, such as 1/0, true/false or yes/no")
    if kind == "count":
        # A count is whole, so in a text file `1,234` is no fraction.
        is_grouped = rf"regexp_full_match(trim({text}), '\d{{1,3}}(,\d{{3}})+')"
        grouped = f"CASE WHEN {is_grouped} THEN replace({text}, ',', '')::DOUBLE END"
        value = f"coalesce({number}, {grouped}, TRY_CAST(trim({text}) AS BOOLEAN)::DOUBLE)"
        return Cell(
            value, f"NOT coalesce({value} BETWEEN 0 AND {MAX_COUNT}, false)", "a count, such as 0 or 1234"
        )
    if kind == "weight":
        return Cell(
            number, f"NOT coalesce({number} > 0 AND {number} <= {MAX_COUNT}, false)", "a positive weight"
        )
    units = " ".join(f"WHEN {number} < 1e{11 + power} THEN 1e{power}" for power in (0, 3, 6))
    unit = f"CASE {units} ELSE 1e9 END"
    value = f"coalesce({number} / {unit}, epoch(TRY_CAST(trim({text}) AS TIMESTAMPTZ)))"
    expected = "an ISO time, or epoch seconds or milliseconds"
    is_bad = f"NOT coalesce(isfinite({value}), false)"
    if kind == "moment":  # a time that may be missing, but may not be a year or a spreadsheet's day number
        is_bad = f"({is_bad} OR {value} BETWEEN 1 AND {MAX_DAY_NUMBER})"
        return Cell(f"CASE WHEN isfinite({value}) THEN {value} END", f"{is_bad} AND NOT {missing}", expected)
    return Cell(value, is_bad, expected)


def finished(source: Source, values: pa.Array, kind: Kind) -> pa.Array:
    """Splits a text file's lists and removes formula guards, which Arrow does faster than SQL."""
    if not source.delimiter or values.type != pa.string():
        return values
    return pc.split_pattern(unguarded(values), "|") if kind == "list" else unguarded(values)


def _number(source: Source, column: str, text: str) -> str:
    """`1,234` and `1.234` are refused as ambiguous, unless that mark is the column's decimal mark."""
    marks, readings = source.decimal_marks(column), []
    for mark, plain in ((".", text), (",", f"replace({text}, ',', '.')")):
        thousands = THOUSANDS.replace("MARK", mark)
        ambiguous = "false" if mark in marks else f"regexp_full_match({text}, '{thousands}')"
        guard = f"NOT {ambiguous}" if mark == "." else f"contains({text}, ',') AND NOT {ambiguous}"
        readings.append(f"CASE WHEN {guard} THEN TRY_CAST({plain} AS DOUBLE) END")
    return f"coalesce({', '.join(readings)})"
