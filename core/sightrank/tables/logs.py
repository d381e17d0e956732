"""Click logs: which columns a spec reads from one, and which version of an ad each row saw."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from sightrank.arrays import Array
from sightrank.features.columns import distinct
from sightrank.spec import FeatureType, Spec
from sightrank.storage.ads import Ad
from sightrank.tables.cells import Kind
from sightrank.tables.table import PLACE, Table

IMAGE_HASH = "image_sha256"
POSITION = "position"

KINDS: dict[FeatureType, Kind] = {
    "category": "text",
    "number": "number",
    "tags": "list",
    "words": "text",
    "ads": "list",
    "sentence": "text",
}


def open_log(spec: Spec, location: str, *needed: str | None) -> Table:
    """A log needs the ad's ID, the user's, and every feature that no catalogue supplies."""
    columns = [spec.data.ad_id, spec.data.user_id, *needed, *spec.names("request"), *spec.names("candidate")]
    return Table(location, [column for column in columns if column])


def log_kinds(spec: Spec, log: Table) -> dict[str, Kind]:
    """The model's inputs among a log's columns."""
    kinds = {name: KINDS[feature.type] for name, feature in spec.inputs.items() if log.has(name)}
    pictures: dict[str, Kind] = {IMAGE_HASH: "text"} if log.has(IMAGE_HASH) else {}
    return kinds | pictures | {spec.data.ad_id: "id"}


def carried_columns(spec: Spec, batch: pa.RecordBatch) -> list[str]:
    """What a log's rows say of their ads."""
    return [name for name in (*spec.names("ad"), IMAGE_HASH) if name in batch.schema.names]


class LoggedAd(NamedTuple):
    """An ad, and what a log's row says of it. A null cell says nothing, and an empty one says "none"."""

    ad_id: str
    said: dict[str, Any]

    def over(self, ad: Ad) -> Ad:
        """What the row says wins over the catalogue."""
        if not self.said:
            return ad
        features = {name: value for name, value in (ad.features | self.said).items() if not is_empty(value)}
        features.pop(IMAGE_HASH, None)
        return replace(ad, features=features, image_sha256=self.said.get(IMAGE_HASH, ad.image_sha256) or None)


def logged_ads(spec: Spec, batch: pa.RecordBatch) -> tuple[list[LoggedAd], Array]:
    """The distinct logged_ads in a batch, and each row's place among them."""
    ad_ids, places = distinct(batch[spec.data.ad_id])
    versions = places.astype(np.int64)
    if not (carried := carried_columns(spec, batch)):
        return [LoggedAd(ad_id, {}) for ad_id in ad_ids], versions
    for name in carried:
        column = pc.binary_join(batch[name], "\x1f") if pa.types.is_list(batch[name].type) else batch[name]
        codes = pc.dictionary_encode(column, null_encoding="encode").indices.to_numpy()
        _, firsts, versions = np.unique(versions * len(batch) + codes, return_index=True, return_inverse=True)
    rows = batch.select(carried).take(firsts).to_pylist()
    # With no file of ads to fall back on, a null can only mean "none".
    blank = {} if spec.data.ads else {name: "" for name in carried if name != IMAGE_HASH}
    said = (blank | {name: value for name, value in row.items() if value is not None} for row in rows)
    return [*map(LoggedAd, (ad_ids[place] for place in places[firsts]), said)], versions


def is_empty(value: object) -> bool:
    return value in (None, "", [], [""]) or (isinstance(value, float) and math.isnan(value))


def sampling_rate(log: Table, batch: pa.RecordBatch, declared: float) -> float:
    """A built log holds every non-click, whatever the spec says of the log that it began with."""
    return 1.0 if log.source_of(batch[PLACE][0].as_py()).is_built else declared
