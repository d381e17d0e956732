"""`predict`: scores a whole log with the graphs that serve, a batch at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from sightrank.arrays import Array, Arrays, sigmoid
from sightrank.errors import Invalid
from sightrank.features.types import Lookups, distinct
from sightrank.parallel import batched
from sightrank.progress import progress
from sightrank.registry.backfill import backfill
from sightrank.registry.model_card import model_card
from sightrank.registry.promotion import read_file_ads
from sightrank.storage.ads import Ad, follows_file
from sightrank.storage.workspace import Workspace
from sightrank.tables.cells import Kind
from sightrank.tables.logs import ad_columns_in, log_kinds, logged_ads, open_log
from sightrank.tables.table import RAW, Table
from sightrank.tables.writing import csv_writer
from sightrank_service.scoring.model import Model

_UNKNOWN = Ad("", deleted=True)
_ROWS_PER_RUN = 512  # small enough for the graph's temporaries to stay in the CPU's cache


class Predictor:
    """Sees the catalogue as the model would if it were live, and loads only the ads that the log names."""

    def __init__(self, workspace: Workspace, model_id: str | None) -> None:
        self._workspace = workspace
        self.model = Model(workspace, model_card(workspace, model_id).id)
        self.schema = self.model.card.schema
        self._is_live = workspace.deployments.current().live == self.model.id
        file_ads = () if self._is_live else read_file_ads(workspace.bundles.open(self.model.id))
        self._file_ads = {ad.ad_id: ad for ad in file_ads}
        self._ad_tables = self.model.new_ad_tables(0)

    def score(
        self, log: Table, extra: Mapping[str, Kind], raw: bool = False
    ) -> Iterator[tuple[pa.RecordBatch, Array]]:
        """Yields each batch of the log with its pCTRs."""
        with progress("Scoring", log.expected_rows()) as advance:
            for batch in log.read(log_kinds(self.schema, log) | dict(extra), raw):
                yield batch, self._score(batch)
                advance(len(batch))

    def _score(self, batch: pa.RecordBatch) -> Array:
        feature_map, lookups = self.model.feature_map, Lookups(self._locate)
        inputs = feature_map.encode_columns("request", batch, lookups)
        inputs |= feature_map.encode_columns("candidate", batch, lookups)
        if ad_columns_in(self.schema, batch):
            tables, inputs["candidate_rows"] = self._as_logged(batch)
        else:
            ad_ids, indices = distinct(batch[self.schema.data.ad_id])
            inputs["candidate_rows"] = self._load(ad_ids).take(indices)
            tables = self._ad_tables.tables
        logits = []
        for start in range(0, len(batch), _ROWS_PER_RUN):
            part = {name: array[start : start + _ROWS_PER_RUN] for name, array in inputs.items()}
            part["request_rows"] = np.arange(len(part["candidate_rows"]))
            logits.append(self.model.score_rows(tables | part))
        return sigmoid(np.concatenate(logits))

    def _as_logged(self, batch: pa.RecordBatch) -> tuple[Arrays, Array]:
        """Tables for the ads as these rows describe them, and each row's index in those tables."""
        seen, places = logged_ads(self.schema, batch)
        found = self._find([*{logged_ad.ad_id for logged_ad in seen}])
        ads = [logged_ad.applied_to(found.get(logged_ad.ad_id, _UNKNOWN)) for logged_ad in seen]
        backfill(self._workspace, self.schema, self.model.card.encoders, ads)
        parts = [self.model.ad_parts(some) for some in batched(ads)]
        tables = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        tables.pop("item_embeddings", None)  # histories point into the loaded ads, not into these
        return self._ad_tables.tables | tables, places

    def _find(self, ad_ids: list[str]) -> dict[str, Ad]:
        ads = self._workspace.ads.find(ad_id for ad_id in ad_ids if "\0" not in ad_id)
        from_file = [ad_id for ad_id in ad_ids if ad_id in self._file_ads and follows_file(ads.get(ad_id))]
        return ads | {ad_id: self._file_ads[ad_id] for ad_id in from_file}

    def _load(self, ad_ids: list[str]) -> Array:
        """Loads these ads, and returns their rows. An unknown ad gets a row too, so it is looked up once."""
        rows = self._ad_tables.index.find(ad_ids)
        if not (missing := [*dict.fromkeys(ad_ids[place] for place in np.flatnonzero(rows == 0).tolist())]):
            return rows
        for some in batched(missing, 1_000):
            found = self._find(some)
            if not self._is_live:
                backfill(self._workspace, self.schema, self.model.card.encoders, found.values())
            ads = [found.get(ad_id, _UNKNOWN) for ad_id in some]
            self._ad_tables.reserve(len(ads))
            self._ad_tables.put(some, self.model.ad_parts(ads), [ad.deleted for ad in ads])
        return self._ad_tables.index.find(ad_ids)

    def _locate(self, ad_ids: list[str]) -> Array:
        self._load(ad_ids)
        return self._ad_tables.locate(ad_ids)


def predict(workspace: Workspace, location: str, out: Path, model_id: str | None) -> dict[str, str | int]:
    predictor = Predictor(workspace, model_id)
    log = open_log(predictor.schema, location)
    if out.suffix.lower() in (".parquet", ".jsonl", ".json", ".tsv"):
        raise Invalid(f"--out {out}: predictions are written as .csv or .csv.gz")
    columns, rows = [column for column in log.columns if column != "pctr"], 0
    with csv_writer(out, [*columns, "pctr"]) as append:
        for batch, pctr in predictor.score(log, {}, raw=True):
            append([*(batch[RAW + column] for column in columns), pa.array(pctr.astype(np.float32))])
            rows += len(batch)
        log.check_bad_rows(predictor.schema.data.skip_bad_rows, "Nothing was written.")
    return {"model": predictor.model.id, "rows": rows, "out": str(out)}
