"""Turns joined rows into a training log's, with the columns that the workspace's models declare."""

import math
from collections.abc import Mapping

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sightrank.features.schema import FeatureSpec
from sightrank.features.types import SIDES, distinct
from sightrank.registry.ad_priors import corrected
from sightrank.registry.declarations import Declarations
from sightrank.registry.model_card import model_card, model_cards
from sightrank.storage.workspace import Workspace
from sightrank.tables.built_logs import column_for
from sightrank.tables.logs import IMAGE_HASH, POSITION
from sightrank_service.feedback.trained_models import TrainedModels

_TYPES = {"text": pa.string(), "number": pa.float64(), "moment": pa.float64(), "list": pa.list_(pa.string())}
# What an ad lacked is written as empty, since a null would let today's catalogue fill it in.
_EMPTY = {"text": "", "number": math.nan, "moment": math.nan, "list": []}
_FACTS = {
    "time": pa.float64(),
    "user_id": pa.string(),
    "ad_id": pa.string(),
    "label": pa.int8(),
    "request_id": pa.string(),
    "model": pa.string(),
    "served_pctr": pa.float64(),
    "served_pctr_at_position": pa.float64(),
    "model_pctr": pa.float64(),
    "bid": pa.float64(),
    "bid_type": pa.string(),
    POSITION: pa.int64(),
    "charge": pa.float64(),
    "new_ad": pa.bool_(),
    IMAGE_HASH: pa.string(),
}


def feature_columns(features: Mapping[str, FeatureSpec], rows: pa.RecordBatch) -> dict[str, pa.Array]:
    """The features as they were served. Many rows share a request or an ad, so each is converted once."""
    columns = {}
    for side in SIDES:
        texts, places = distinct(rows[f"{side}_features"])
        decode = msgspec.json.decode if side == "ad" else msgspec.msgpack.decode
        records = [decode(text) or {} for text in texts]
        for name, feature in features.items():
            if feature.side == side:
                missing = _EMPTY[feature.kind.cell] if side == "ad" else None
                values = (feature.kind.parse_stored(record.get(name)) for record in records)
                filled = [missing if value is None else value for value in values]
                columns[name] = pa.array(filled, _TYPES[feature.kind.cell]).take(places)
    return columns


class LogRows:
    """`columns` names each fact in the log. The time, user, ad and label have the live spec's names."""

    def __init__(self, workspace: Workspace) -> None:
        live, self._models = model_card(workspace), TrainedModels(workspace)
        self._declared, data = Declarations(model_cards(workspace), live.id).features, live.schema.data
        features = {name: _TYPES[feature.kind.cell] for name, feature in self._declared.items()}
        roles = {"time": data.time, "user_id": data.user_id, "ad_id": data.ad_id, "label": data.label}
        named = {role: name for role, name in (roles | {POSITION: data.position}).items() if name}
        self.columns = {fact: column_for(fact, {*features, *named.values()}) for fact in _FACTS} | named
        self.schema = pa.schema(features | {self.columns[fact]: kind for fact, kind in _FACTS.items()})

    def of(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """`rows` are merged impressions that have a `label`."""
        served = corrected(rows["model_pctr"].to_numpy(), rows["factor"].to_numpy())
        positions = rows[POSITION].cast(pa.float64()).fill_null(np.nan).to_numpy()
        facts = {fact: rows[fact] for fact in _FACTS if fact in rows.schema.names} | {
            "served_pctr": served,
            "served_pctr_at_position": self._models.at_positions(
                rows["model"].to_pylist(), served, positions
            ),
            "bid_type": pc.if_else(rows["is_cpm"], "cpm", "cpc"),
            "charge": pc.add(rows["impression_charge"].fill_null(0), rows["click_charge"].fill_null(0)),
            IMAGE_HASH: rows[IMAGE_HASH].fill_null(""),
        }
        columns = feature_columns(self._declared, rows) | {
            self.columns[fact]: each for fact, each in facts.items()
        }
        return pa.RecordBatch.from_pydict(columns, self.schema)
