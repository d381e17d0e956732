"""The feature map: the whole contract between data and a model's tensors.

Each side becomes up to three arrays, and the request side a fourth:

    {side}_categories  [B, F]     table rows
    {side}_lists       [B, F, L]  table rows, padded with 0
    {side}_numbers     [B, F]     NaN where missing
    histories          [B, F, L]  rows of the catalogue, padded with 0
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.errors import Invalid
from sightrank.features import values
from sightrank.features.vocabulary import Vocabulary
from sightrank.spec import FeatureType, Side, Spec

Features = Mapping[str, Any]
Locate = Callable[[list[str]], Array]
"""Ad IDs to rows of a catalogue, with 0 for those it lacks."""

_GROUPS = {"category": "categories", "tags": "lists", "words": "lists", "number": "numbers"}
TOKEN_TYPES = ("category", "tags", "words")


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    side: Side
    type: FeatureType
    max_length: int
    vocabulary: Vocabulary

    def encode(self, column: Sequence[Any], locate: Locate) -> Array | list[int] | list[float]:
        """Lists keep their last `max_length` items, and text its first `max_length` words."""
        if self.type == "category":
            return self.vocabulary.rows_of(column)
        if self.type == "number":
            return [values.number(value) for value in column]
        lists: Sequence[Sequence[Any]]
        if self.type == "words":
            lists = [values.words(value)[: self.max_length] for value in column]
        else:
            lists = [values.items(value)[-self.max_length :] for value in column]
        return pad(self.encode_items([*chain.from_iterable(lists)], locate), [*map(len, lists)])

    def encode_items(self, items: list[Any], locate: Locate) -> Array | list[int]:
        return locate([*map(values.token, items)]) if self.type == "ads" else self.vocabulary.rows_of(items)


def pad(rows: Array | list[int], lengths: Array | list[int]) -> Array:
    """Cuts a flat run of rows into lists of the given lengths: `[B, L]`."""
    lengths = np.asarray(lengths)
    width = max(int(lengths.max(initial=0)), 1)
    if len(rows) == width * len(lengths):
        return np.asarray(rows, np.int32).reshape(-1, width)
    padded = np.zeros((len(lengths), width), np.int32)
    padded[np.arange(width) < lengths[:, None]] = rows
    return padded


def no_catalogue(ad_ids: list[str]) -> Array:
    return np.zeros(len(ad_ids), np.int32)


class FeatureMap:
    def __init__(self, spec: Spec, vocabularies: dict[str, Vocabulary]) -> None:
        self.spec = spec
        self.vocabularies = vocabularies
        self.groups: dict[Side, dict[str, list[Field]]] = {"request": {}, "ad": {}, "candidate": {}}
        for name, feature in spec.inputs.items():
            if feature.type != "sentence":
                vocabulary = vocabularies[name] if feature.type in TOKEN_TYPES else Vocabulary(0, False)
                group = "histories" if feature.type == "ads" else f"{feature.side}_{_GROUPS[feature.type]}"
                field = Field(name, feature.side, feature.type, feature.max_length, vocabulary)
                self.groups[feature.side].setdefault(group, []).append(field)

    def fields(self, group: str) -> list[Field]:
        return next((groups[group] for groups in self.groups.values() if group in groups), [])

    def assemble(self, side: Side, count: int, encode: Callable[[Field], Any]) -> Arrays:
        """Lays the encoded columns of one side out as that side's arrays."""
        arrays = {}
        for group, fields in self.groups[side].items():
            columns = [encode(field) for field in fields]
            if (kind := fields[0].type) in ("category", "number"):
                dtype = np.float32 if kind == "number" else np.int32
                arrays[group] = np.ascontiguousarray(np.array(columns, dtype).T)
            else:
                width = max(column.shape[1] for column in columns)
                arrays[group] = lists = np.zeros((count, len(fields), width), np.int32)
                for index, column in enumerate(columns):
                    lists[:, index, : column.shape[1]] = column
        return arrays

    def encode(self, side: Side, records: Sequence[Features], locate: Locate = no_catalogue) -> Arrays:
        def encode_field(field: Field) -> Any:
            name = field.name
            try:
                return field.encode([record.get(name) for record in records], locate)
            except ValueError as error:
                raise Invalid(f"features.{name}: {error}", f"features.{name}") from None

        return self.assemble(side, len(records), encode_field)


def normalized(kind: FeatureType, value: object) -> str | float | list[str] | None:
    """A value as the type that its feature declares, or None where missing."""
    if kind == "number":
        return None if np.isnan(number := values.number(value)) else number
    if kind in ("tags", "ads"):
        return [*map(values.token, values.items(value))] if value not in (None, "") else None
    return values.text(value) or None


def lenient(kind: FeatureType, value: object) -> str | float | list[str] | None:
    """For stored values: one that another model's type let in counts as missing."""
    try:
        return normalized(kind, value)
    except ValueError:
        return None
