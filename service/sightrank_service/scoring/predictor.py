"""Scores the rows of a log with the graphs that serve. Only pipelines and the joiner load this."""

import time
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sightrank.arrays import Array, Arrays, sigmoid
from sightrank.features.ads import trained_row
from sightrank.features.types import Lookups, distinct
from sightrank.parallel import batched
from sightrank.progress import progress
from sightrank.registry.backfill import backfill
from sightrank.registry.model_card import model_card
from sightrank.registry.promotion import read_file_ads
from sightrank.storage.ads import Ad, follows_file
from sightrank.storage.workspace import Workspace
from sightrank.tables.cells import Kind
from sightrank.tables.labels import label_kinds, position_column, with_impressions
from sightrank.tables.logs import IMAGE_HASH, ad_columns_in, log_kinds, logged_ads, open_log
from sightrank.tables.table import Table
from sightrank_service.feedback.log_rows import feature_columns
from sightrank_service.scoring.model import Model

_UNKNOWN = Ad("", deleted=True)
_ROWS_PER_RUN = 512  # small enough for the graph's temporaries to stay in the CPU's cache


class ScoredBatch(NamedTuple):
    """`trained_ad` is each row's ad as a row of the model's embeddings, or 0 for a new ad."""

    rows: pa.RecordBatch
    pctr: Array
    pctr_at_position: Array
    trained_ad: Array


class Predictor:
    """Sees the catalogue as the model would if it were live, and loads only the ads that the log names."""

    def __init__(self, workspace: Workspace, model_id: str | None) -> None:
        self._workspace = workspace
        self.model = Model(workspace, model_card(workspace, model_id).id)
        self.schema = self.model.card.schema
        ids = self.model.feature_map.vocabularies[self.schema.data.ad_id]
        self._trained_row = partial(trained_row, ids=ids)
        self._forget_ads()

    def renewed(self) -> "Predictor":
        """A predictor that shares this one's loaded model, and sees the catalogue as it is now."""
        (other := copy(self))._forget_ads()
        return other

    def _forget_ads(self) -> None:
        workspace = self._workspace
        self._is_live = workspace.deployments.current().live == self.model.id
        file_ads = () if self._is_live else read_file_ads(workspace.bundles.open(self.model.id))
        self._file_ads = {ad.ad_id: ad for ad in file_ads}
        self._ad_tables = self.model.new_ad_tables(0)
        self._trained_ads: dict[str, int] = {}

    def open(self, location: str, *needed: str | None) -> Table:
        """Opens a log that must have the model's inputs, and these columns."""
        return open_log(self.schema, location, *needed, added=self.model.card.details.training.added_features)

    def score(
        self, log: Table, labelled: bool, also: Mapping[str, Kind] | None = None, raw: Sequence[str] = ()
    ) -> Iterator[ScoredBatch]:
        """A batch has the inputs, the labels if `labelled`, and the columns in `also` and `raw`."""
        data, kinds = self.schema.data, {**(also or {}), **log_kinds(self.schema, log)}
        position = position_column(self.schema, log)
        if position:
            kinds[position] = "number"
        if data.time and self.model.needs_times:
            kinds[data.time] = "moment"
        batches = (
            with_impressions(data, log, log.read(kinds | label_kinds(data), raw))
            if labelled
            else log.read(kinds, raw)
        )
        with progress("Scoring", log.expected_rows()) as advance:
            for batch in batches:
                yield self._score(batch, position)
                advance(len(batch))

    def rescore(self, joined: pa.RecordBatch) -> Array:
        """This model's pCTRs for joined rows, whichever model served them."""
        data, facts = self.schema.data, {IMAGE_HASH: joined[IMAGE_HASH].fill_null("")}
        roles = {data.time: "scored", data.user_id: "user_id", data.ad_id: "ad_id"}
        facts |= {name: joined[column] for name, column in roles.items() if name}
        return self._score(pa.record_batch(feature_columns(self.schema.features, joined) | facts), None).pctr

    def _score(self, batch: pa.RecordBatch, position: str | None) -> ScoredBatch:
        model, data, lookups = self.model, self.schema.data, Lookups(self._locate)
        inputs = model.feature_map.encode_columns("request", batch, lookups)
        inputs |= model.feature_map.encode_columns("candidate", batch, lookups)
        if model.needs_times:
            inputs["impression_times"] = batch[data.time].fill_null(time.time()).to_numpy().astype(np.int64)
        ad_ids, indices = distinct(batch[data.ad_id])
        if ad_columns_in(self.schema, batch):
            loaded = self._load(ad_ids).take(indices) if model.has_parts else indices
            ads, rows = self._as_logged(batch)
            tables, trained = self._tables_of(ads), np.take([*map(self._trained_row, ads)], rows)
        else:
            rows = loaded = self._load(ad_ids).take(indices)
            tables = self._ad_tables.tables
            trained = np.take([self._trained_ads[each] for each in ad_ids], indices)
        logits = []
        for start in range(0, len(batch), _ROWS_PER_RUN):
            some = slice(start, start + _ROWS_PER_RUN)
            part = {name: array[some] for name, array in inputs.items()} | {"candidate_rows": rows[some]}
            part["request_rows"] = each = np.arange(len(rows[some]))
            if model.has_parts:
                tokens = tables["ad_tokens"].take(rows[some])
                recent, pairs = model.derived(part, each, loaded[some], tokens, self._ad_tables.tables)
                part |= recent | pairs
            logits.append(model.score_rows(tables | part))
        pctr = sigmoid(np.concatenate(logits))
        moved = model.positions.moved(pctr, batch[position].to_numpy(False)) if position else pctr
        return ScoredBatch(batch, pctr, moved, trained)

    def _as_logged(self, batch: pa.RecordBatch) -> tuple[list[Ad], Array]:
        """The ads as these rows describe them, and each row's index among them."""
        seen, places = logged_ads(self.schema, batch)
        found = self.find_ads([*{logged_ad.ad_id for logged_ad in seen}])
        return [ad.applied_to(found.get(ad.ad_id, _UNKNOWN)) for ad in seen], places

    def _tables_of(self, ads: list[Ad]) -> Arrays:
        backfill(self._workspace, self.schema, self.model.card.encoders, ads)
        parts = [self.model.ad_parts(some) for some in batched(ads)]
        tables = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        tables.pop("item_embeddings", None)  # histories point into the loaded ads, not into these
        return self._ad_tables.tables | tables

    def find_ads(self, ad_ids: list[str]) -> dict[str, Ad]:
        ads = self._workspace.ads.find(ad_id for ad_id in ad_ids if "\0" not in ad_id)
        from_file = [ad_id for ad_id in ad_ids if ad_id in self._file_ads and follows_file(ads.get(ad_id))]
        return ads | {ad_id: self._file_ads[ad_id] for ad_id in from_file}

    def _load(self, ad_ids: list[str]) -> Array:
        """Loads these ads, and returns their rows. An unknown ad gets a row too, so it is looked up once."""
        rows = self._ad_tables.index.find(ad_ids)
        if not (missing := [*dict.fromkeys(ad_ids[place] for place in np.flatnonzero(rows == 0).tolist())]):
            return rows
        for some in batched(missing, 1_000):
            found = self.find_ads(some)
            if not self._is_live:
                backfill(self._workspace, self.schema, self.model.card.encoders, found.values())
            ads = [found.get(ad_id, _UNKNOWN) for ad_id in some]
            self._trained_ads.update(zip(some, map(self._trained_row, ads), strict=True))
            self._ad_tables.reserve(len(ads))
            self._ad_tables.put(some, self.model.ad_parts(ads), [ad.deleted for ad in ads])
        return self._ad_tables.index.find(ad_ids)

    def _locate(self, ad_ids: list[str]) -> Array:
        self._load(ad_ids)
        return self._ad_tables.locate(ad_ids)
