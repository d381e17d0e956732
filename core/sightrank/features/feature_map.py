"""Turns records and files' columns into a model's input tensors. docs/architecture.md lists the tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sightrank.arrays import Arrays
from sightrank.errors import Invalid, TooLarge
from sightrank.features.schema import Schema
from sightrank.features.types import SIDES, Feature, Lookups, Side
from sightrank.features.vocabulary import Vocabulary
from sightrank.limits import MAX_CANDIDATE_ITEMS

if TYPE_CHECKING:
    import pyarrow as pa


class FeatureMap:
    def __init__(
        self, schema: Schema, vocabularies: dict[str, Vocabulary], tensors: Mapping[str, list[str]]
    ) -> None:
        """`tensors` gives the features in each tensor, in the order of its columns."""
        self.schema = schema
        self.vocabularies = vocabularies
        self.tensors: dict[Side, dict[str, list[Feature]]] = {side: {} for side in SIDES}
        inputs, no_tokens = schema.inputs, Vocabulary(0, is_list=False)
        for tensor, names in tensors.items():
            features = [
                inputs[n].kind(n, inputs[n].max_length, vocabularies.get(n, no_tokens)) for n in names
            ]
            self.tensors[inputs[names[0]].side][tensor] = features

    def encode(self, side: Side, records: Sequence[Mapping[str, Any]], lookups: Lookups) -> Arrays:
        if side == "candidate":
            lookups = lookups._replace(spend=_allowance())

        def encode_feature(feature: Feature) -> Any:
            name = feature.name
            values = [record.get(name) for record in records]
            try:
                return feature.encode(values, lookups)
            except ValueError as error:
                if side == "candidate":
                    for index, value in enumerate(values):
                        feature.check(value, f"candidates[{index}].features.{name}")
                raise Invalid(f"features.{name}: {error}", f"features.{name}") from None

        return self._assemble(side, encode_feature)

    def encode_columns(self, side: Side, batch: "pa.RecordBatch", lookups: Lookups) -> Arrays:
        return self._assemble(side, lambda feature: feature.encode_column(batch[feature.name], lookups))

    def _assemble(self, side: Side, encode: Callable[[Feature], Any]) -> Arrays:
        """Scalar features make `[B, F]`, and the others `[B, F, L]`, padded with 0."""
        arrays: Arrays = {}
        for tensor, features in self.tensors[side].items():
            columns, dtype = [*map(encode, features)], features[0].dtype
            if features[0].is_scalar:
                arrays[tensor] = np.ascontiguousarray(np.array(columns, dtype).T)
            else:
                width = max(column.shape[1] for column in columns)
                arrays[tensor] = stacked = np.zeros((len(columns[0]), len(columns), width), dtype)
                for index, column in enumerate(columns):
                    stacked[:, index, : column.shape[1]] = column
        return arrays


def _allowance() -> Callable[[int], None]:
    """Bounds the work on one request's candidates, since every other request waits for it."""
    left = MAX_CANDIDATE_ITEMS

    def spend(items: int) -> None:
        nonlocal left
        if (left := left - items) < 0:
            message = f"the candidates' texts and lists may have {MAX_CANDIDATE_ITEMS} words and items in all"
            raise TooLarge(f"{message}; split the request", "candidates")

    return spend
