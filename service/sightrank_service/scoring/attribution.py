"""Splits a model's logit among the features, by scoring an ad with some of them left out.

It only mixes the graphs' inputs, so it works for any kind of model.
"""

from typing import Any, NamedTuple

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.features.types import Lookups, Side
from sightrank.storage.ads import Ad
from sightrank_service.scoring.query import Query
from sightrank_service.scoring.scorer import Scorer
from sightrank_service.scoring.shapley import design_for


class Part(NamedTuple):
    """A feature, or the picture, with where it is in the inputs: each tensor and its columns there."""

    name: str
    side: Side
    places: list[tuple[str, int | slice]]


class Attribution:
    """For one query. Its inputs have two rows: row 0 with nothing known, and row 1 as they were scored."""

    def __init__(self, scorer: Scorer, query: Query) -> None:
        self._model, self._time = scorer.model, int(scorer.time_of(query))
        feature_map, data = self._model.feature_map, self._model.card.schema.data
        features = query.features | ({data.user_id: query.user_id} if data.user_id else {})
        with scorer.ad_tables.lock:
            self._request = feature_map.encode("request", [{}, features], Lookups(scorer.ad_tables.locate))
            self._rows, self._loaded = scorer.ad_tables.index.find(query.ad_ids), scorer.ad_tables.tables
        self.parts = [
            Part(feature.name, side, [(tensor, column)])
            for side, tensors in feature_map.tensors.items()
            for tensor, group in tensors.items()
            for column, feature in enumerate(group)
        ]
        self._id_place = [part.name for part in self.parts].index(data.ad_id)
        if (encoders := self._model.card.encoders).codebook:
            names = ["picture_vectors", "visual_ids"] if encoders.visual_ids else ["picture_vectors"]
            self.parts.append(Part("picture", "ad", [(name, slice(None)) for name in names]))

    def effects(self, index: int, ad: Ad, features: dict[str, Any], logit: float) -> Array:
        """What each of `parts` adds to the logit with which the query's candidate at `index` was served."""
        inputs: dict[Side, Arrays] = {
            "request": self._request,
            "ad": self._model.ad_inputs([Ad(""), ad]),
            "candidate": self._model.feature_map.encode("candidate", [{}, features], Lookups()),
        }
        is_present = np.array([_differs(inputs[part.side], part) for part in self.parts])
        # An ad that the model never learnt can still be known by its place in a history.
        is_present[self._id_place] |= self._model.has_parts and bool(self._rows[index])
        design = design_for(int(is_present.sum()))
        kept = np.zeros((len(design.coalitions), len(self.parts)), bool)
        kept[:, is_present] = design.coalitions
        logits = self._logits(inputs, kept, self._rows[index]).astype(np.float64)
        logits[-1] = logit  # it can differ in the seventh digit, since it came from another run
        effects = np.zeros(len(self.parts))
        effects[is_present] = design.weights @ logits
        return effects

    def _logits(self, inputs: dict[Side, Arrays], kept: Array, row: int) -> Array:
        """A logit for each row of `kept` [C, parts], which says what is not left out."""
        model = self._model
        request, request_rows = self._variants("request", inputs["request"], kept)
        ads, ad_rows = self._variants("ad", inputs["ad"], kept)
        candidates, candidate_rows = self._variants("candidate", inputs["candidate"], kept)
        tables = model.tables_of(ads)
        tables.pop("item_embeddings", None)  # histories point into the loaded ads, not into these
        arrays = request | {name: array[candidate_rows] for name, array in candidates.items()}
        arrays |= {"request_rows": request_rows, "candidate_rows": ad_rows}
        arrays["impression_times"] = np.full(len(kept), self._time, np.int64)
        if model.has_parts:
            loaded_rows, tokens = np.where(kept[:, self._id_place], row, 0), tables["ad_tokens"][ad_rows]
            recent, pairs = model.derived(request, request_rows, loaded_rows, tokens, self._loaded)
            arrays |= recent | pairs
        return model.score_rows(self._loaded | tables | arrays)

    def _variants(self, side: Side, inputs: Arrays, kept: Array) -> tuple[Arrays, Array]:
        """One side's inputs, with a row for each distinct choice of its parts, and each choice's row."""
        its = [place for place, part in enumerate(self.parts) if part.side == side]
        choices, rows = np.unique(kept[:, its], axis=0, return_inverse=True)
        variants = {name: array[:1].repeat(len(choices), 0) for name, array in inputs.items()}
        for place, is_kept in zip(its, choices.T, strict=True):
            for tensor, columns in self.parts[place].places:
                variants[tensor][is_kept, columns] = inputs[tensor][1, columns]
        return variants, rows.ravel()


def _differs(inputs: Arrays, part: Part) -> bool:
    """Whether the model can tell this part from a missing one."""
    return not all(
        np.array_equal(inputs[name][0, columns], inputs[name][1, columns], equal_nan=True)
        for name, columns in part.places
    )
