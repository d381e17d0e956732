"""Reads how often each row of a log was shown and clicked, and where. A row may sum up many impressions."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sightrank.arrays import Array
from sightrank.features.schema import DataSchema, Schema
from sightrank.tables.cells import Kind
from sightrank.tables.logs import POSITION
from sightrank.tables.table import PLACE, Table


class Labels(NamedTuple):
    """`click` is the share of a row's impressions that were clicked. `weight` counts all of them."""

    click: Array
    impressions: Array
    weight: Array


def label_kinds(data: DataSchema) -> dict[str, Kind]:
    kinds: dict[str | None, Kind] = {data.impressions: "count", data.weight: "weight"}
    kinds[data.label] = "count" if data.impressions else "label"
    return {name: kind for name, kind in kinds.items() if name}


def with_impressions(
    data: DataSchema, log: Table, batches: Iterable[pa.RecordBatch]
) -> Iterable[pa.RecordBatch]:
    """Leaves out the rows that were never shown, and rejects those with more clicks than impressions."""
    for batch in batches:
        if data.impressions:
            clicks, impressions = _column(batch, data.label), _column(batch, data.impressions)
            for row in np.flatnonzero(clicks > impressions).tolist():
                reason = f"it has more clicks ({clicks[row]:g}) than impressions ({impressions[row]:g})"
                log.reject(batch[PLACE][row].as_py(), reason)
            batch = batch.filter((clicks <= impressions) & (impressions > 0))
        if len(batch):
            yield batch


def read_labels(data: DataSchema, batch: pa.RecordBatch) -> Labels:
    impressions = _column(batch, data.impressions)
    return Labels(
        _column(batch, data.label) / impressions, impressions, impressions * _column(batch, data.weight)
    )


def position_column(schema: Schema, log: Table) -> str | None:
    """The spec's column of positions or, if it names none, a built log's."""
    name = schema.data.position or (POSITION if log.is_built and POSITION not in schema.features else None)
    return name if name and log.has(name) else None


def _column(batch: pa.RecordBatch, name: str | None) -> Array:
    """A file without the column counts each row once."""
    return batch[name].cast(pa.float64()).fill_null(1).to_numpy() if name else np.ones(len(batch))
