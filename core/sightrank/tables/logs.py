"""Click logs: which columns a schema reads from one, and which version of an ad each row saw."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from sightrank.arrays import Array
from sightrank.features.schema import Schema
from sightrank.features.types import distinct
from sightrank.progress import note
from sightrank.storage.ads import Ad
from sightrank.tables.cells import Kind
from sightrank.tables.formats import missing_column
from sightrank.tables.table import PLACE, Table

IMAGE_HASH = "image_sha256"
POSITION = "position"


def open_log(
    schema: Schema,
    location: str,
    *needed: str | None,
    added: Collection[str] = (),
    with_ads: bool = False,
    paths: list[Path] | None = None,
) -> Table:
    """Opens a log, which holds the ads' features too if `with_ads`.

    Some of its files may lack a feature's column. All may, for a feature that a warm start has `added`.
    """
    features = schema.names() if with_ads else schema.names("request") + schema.names("candidate")
    columns = [column for column in (schema.data.ad_id, schema.data.user_id, *needed) if column]
    log = Table(location, columns, features, paths)
    for name in features:
        if not log.has(name) and name not in added:
            raise missing_column(log.sources[0], name, columns)
        if lacking := [source for source in log.sources if source.find(name) is None]:
            rows = sum(source.expected_rows() for source in lacking)
            note(f"{name} is missing in {rows:,} rows: {len(lacking)} of the log's files have no such column")
    return log


def log_kinds(schema: Schema, log: Table) -> dict[str, Kind]:
    """The model's inputs that a log gives. An ad's features may come from the catalogue instead."""
    kinds: dict[str, Kind] = {
        name: each.kind.cell for name, each in schema.inputs.items() if each.side != "ad" or log.has(name)
    }
    pictures: dict[str, Kind] = {IMAGE_HASH: "text"} if log.has(IMAGE_HASH) else {}
    return kinds | pictures | {schema.data.ad_id: "id"}


def ad_columns_in(schema: Schema, batch: pa.RecordBatch) -> list[str]:
    """The ad features, and the picture's hash, that a log's rows have."""
    return [name for name in (*schema.names("ad"), IMAGE_HASH) if name in batch.schema.names]


class LoggedAd(NamedTuple):
    """An ad as a log's row describes it. A null cell is left out of `values`, and an empty one is kept."""

    ad_id: str
    values: dict[str, Any]

    def applied_to(self, ad: Ad) -> Ad:
        """The catalogue's ad, with the row's values in place of its own."""
        if not self.values:
            return ad
        features = {name: value for name, value in (ad.features | self.values).items() if not is_empty(value)}
        features.pop(IMAGE_HASH, None)
        sha256 = self.values.get(IMAGE_HASH, ad.image_sha256) or None
        return replace(ad, features=features, image_sha256=sha256)


def logged_ads(schema: Schema, batch: pa.RecordBatch) -> tuple[list[LoggedAd], Array]:
    """The distinct versions of ads in a batch, and each row's index among them."""
    ad_ids, indices = distinct(batch[schema.data.ad_id])
    versions = indices.astype(np.int64)
    if not (logged := ad_columns_in(schema, batch)):
        return [LoggedAd(ad_id, {}) for ad_id in ad_ids], versions
    for name in logged:
        column = pc.binary_join(batch[name], "\x1f") if pa.types.is_list(batch[name].type) else batch[name]
        codes = pc.dictionary_encode(column, null_encoding="encode").indices.to_numpy()
        _, firsts, versions = np.unique(versions * len(batch) + codes, return_index=True, return_inverse=True)
    rows = batch.select(logged).take(firsts).to_pylist()
    # Without a file of ads there is nothing to fall back on, so a null means that the ad has no value.
    blank = {} if schema.data.ads else {name: "" for name in logged if name != IMAGE_HASH}
    values = (blank | {name: value for name, value in row.items() if value is not None} for row in rows)
    return [*map(LoggedAd, (ad_ids[index] for index in indices[firsts]), values)], versions


def is_empty(value: object) -> bool:
    return value in (None, "", [], [""]) or (isinstance(value, float) and math.isnan(value))


def sampling_rate(log: Table, batch: pa.RecordBatch, declared: float) -> float:
    """The share of non-clicks kept. A built log has them all, whatever the spec says of the first log."""
    return 1.0 if log.source_of(batch[PLACE][0].as_py()).is_built else declared
