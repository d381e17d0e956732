"""Joins events to the recorded requests that they came from, giving rows as they were served."""

import struct
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import pyarrow as pa

from sightrank.declarations import Declarations
from sightrank.features.feature_map import lenient
from sightrank.features.values import token
from sightrank.model_card import model_card, model_cards
from sightrank.spec import FeatureSpec, FeatureType
from sightrank.storage.ads import Ad
from sightrank.storage.events import Showing
from sightrank.tables.logs import IMAGE_HASH, POSITION
from sightrank.workspace import Workspace
from sightrank_service.loop.recordings import Recording, RecordingReader

_TYPES: dict[FeatureType, pa.DataType] = {
    "number": pa.float64(),
    "tags": pa.list_(pa.string()),
    "ads": pa.list_(pa.string()),
}
_FACTS = {
    "request_id": pa.string(),
    "model": pa.string(),
    "served_pctr": pa.float64(),
    "bid": pa.float64(),
    "bid_type": pa.string(),
    POSITION: pa.int64(),
    "charge": pa.float64(),
    "new_ad": pa.bool_(),
    IMAGE_HASH: pa.string(),
}


class ServedRows:
    """Columns take the live spec's names. A fact whose name a feature has taken gains `served_` in front."""

    def __init__(self, workspace: Workspace, window_seconds: float, now: float) -> None:
        self._workspace = workspace
        self._window = window_seconds
        self._now = now
        self._reader = RecordingReader(workspace.files)
        self._cards = {card.id: card for card in model_cards(workspace)}
        self._known_ads = cache(self._read_known_ads)
        live = model_card(workspace)
        self._sides = Declarations(list(self._cards.values()), live.id).sides
        data = live.spec.data
        features = {
            name: _TYPES.get(f.type, pa.string()) for side in self._sides.values() for name, f in side.items()
        }
        roles = {"time": data.time, "user_id": data.user_id, "ad_id": data.ad_id, "label": data.label}
        named = {role: name for role, name in (roles | {POSITION: data.position}).items() if name}
        taken = {*features, *named.values()}
        self.columns = {
            fact: f"served_{fact}" if fact in taken else fact for fact in (*roles, *_FACTS)
        } | named
        types = {
            "time": pa.float64(),
            "user_id": pa.string(),
            "ad_id": pa.string(),
            "label": pa.int8(),
        } | _FACTS
        self.schema = pa.schema(features | {self.columns[fact]: kind for fact, kind in types.items()})

    def join(self, showings: Sequence[Showing], counts: Counter[str]) -> pa.RecordBatch:
        versions = self._workspace.ads.versions({showing.ad_id for showing in showings})
        rows, request_id, recording = [], "", None
        ranks: dict[str, int] = {}
        request: dict[str, Any] = {}
        for showing in showings:
            if showing.request_id != request_id:
                request_id, recording = showing.request_id, self._reader.find(showing.request_id)
                # An ad that was ranked once for each of several bids was shown for its best.
                ranks = (
                    dict(reversed([(ad, rank) for rank, ad in enumerate(recording.ad_ids)]))
                    if recording
                    else {}
                )
                request = _values(self._sides["request"], recording.features) if recording else {}
            if recording is None or (rank := ranks.get(showing.ad_id)) is None:
                counts["unrecorded"] += 1
                continue
            shown = min(recording.time, showing.clicked or 0.0) if showing.shown is None else showing.shown
            if shown + self._window > self._now:
                counts["open"] += 1
                continue
            clicked = showing.clicked is not None and showing.clicked - shown <= self._window
            counts["late_clicks"] += showing.clicked is not None and not clicked
            ad = next((ad for ad in versions.get(showing.ad_id, ()) if ad.change <= recording.change), Ad(""))
            facts = self._facts(showing, recording, rank) | {"time": shown, "label": int(clicked)}
            facts[IMAGE_HASH] = ad.image_sha256 or ""
            candidate = recording.candidate_features[rank] if recording.candidate_features else None
            rows.append(
                request
                | _values(self._sides["candidate"], candidate or {})
                | _ad_values(self._sides["ad"], ad.features)
                | {self.columns[fact]: value for fact, value in facts.items()}
            )
        return pa.RecordBatch.from_pylist(rows, self.schema)

    def _facts(self, showing: Showing, recording: Recording, rank: int) -> dict[str, Any]:
        return {
            "request_id": showing.request_id,
            "user_id": recording.user_id,
            "ad_id": showing.ad_id,
            "model": recording.model,
            "served_pctr": struct.unpack_from("<d", recording.pctr, 8 * rank)[0],
            "bid": struct.unpack_from("<d", recording.bids, 8 * rank)[0],
            "bid_type": "cpm" if rank in recording.cpm_ranks else "cpc",
            POSITION: showing.position,
            "charge": (showing.impression_charge or 0.0) + (showing.click_charge or 0.0),
            "new_ad": token(showing.ad_id) not in self._known_ads(recording.model),
        }

    def _read_known_ads(self, model_id: str) -> dict[str, int]:
        if not (card := self._cards.get(model_id)):
            return {}
        column = card.spec.data.ad_id
        return card.vocabularies(self._workspace.bundles.open(model_id), [column])[column].rows


def _values(declared: dict[str, FeatureSpec], features: dict[str, Any]) -> dict[str, Any]:
    return {name: lenient(feature.type, features.get(name)) for name, feature in declared.items()}


def _ad_values(declared: dict[str, FeatureSpec], features: dict[str, Any]) -> dict[str, Any]:
    """What an ad lacked is written as empty, since a null would let today's catalogue fill it in."""
    return {
        name: {"number": float("nan"), "tags": []}.get(declared[name].type, "") if value is None else value
        for name, value in _values(declared, features).items()
    }
