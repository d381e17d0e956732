"""Encodes whole Arrow columns, by handing each distinct value once to the encoder that requests use."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sightrank.arrays import Array, Arrays
from sightrank.features.feature_map import FeatureMap, Field, Locate, pad
from sightrank.limits import MAX_TEXT_LENGTH
from sightrank.spec import Side


def distinct(column: pa.Array) -> tuple[list[Any], Array]:
    """A text column's distinct values, and each row's place among them."""
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return encoded.dictionary.to_numpy(zero_copy_only=False).tolist(), encoded.indices.to_numpy()


def encode_columns(feature_map: FeatureMap, side: Side, batch: pa.RecordBatch, locate: Locate) -> Arrays:
    return feature_map.assemble(side, len(batch), lambda field: _encode(field, batch[field.name], locate))


def _encode(field: Field, column: pa.Array, locate: Locate) -> Array:
    if field.type == "number":
        numbers: Array = column.to_numpy(zero_copy_only=False)
        return numbers
    if field.type in ("category", "words"):
        if field.type == "words":
            column = pc.utf8_slice_codeunits(column, 0, MAX_TEXT_LENGTH)
        values, places = distinct(column)
        return np.asarray(field.encode(values, locate), np.int32).take(places, axis=0)
    items, places = distinct(pc.list_flatten(column))
    rows = np.asarray(field.encode_items(items, locate), np.int32).take(places)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if lengths.max(initial=0) > field.max_length:
        from_end = np.repeat(lengths.cumsum(), lengths) - np.arange(len(rows))
        rows, lengths = rows[from_end <= field.max_length], np.minimum(lengths, field.max_length)
    return pad(rows, lengths)
