"""Joins events to the recorded requests that they came from, giving rows as they were served."""

import math
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sightrank.features.ads import trained_row
from sightrank.features.types import Side
from sightrank.features.vocabulary import Vocabulary
from sightrank.registry.declarations import Declarations
from sightrank.registry.model_card import model_card, model_cards
from sightrank.registry.positions import PositionEffects
from sightrank.storage.ads import Ad
from sightrank.storage.events import Impression
from sightrank.storage.workspace import Workspace
from sightrank.tables.logs import IMAGE_HASH, POSITION
from sightrank_service.feedback.recordings import Recording, RecordingReader

_TYPES = {"text": pa.string(), "number": pa.float64(), "moment": pa.float64(), "list": pa.list_(pa.string())}
# What an ad lacked is written as empty, since a null would let today's catalogue fill it in.
_EMPTY = {"text": "", "number": math.nan, "moment": math.nan, "list": []}
_AT_POSITION = "served_pctr_at_position"
_FIXED_COLUMNS = {
    "time": pa.float64(),
    "user_id": pa.string(),
    "ad_id": pa.string(),
    "label": pa.int8(),
    "request_id": pa.string(),
    "model": pa.string(),
    "served_pctr": pa.float64(),
    _AT_POSITION: pa.float64(),
    "bid": pa.float64(),
    "bid_type": pa.string(),
    POSITION: pa.int64(),
    "charge": pa.float64(),
    "new_ad": pa.bool_(),
    IMAGE_HASH: pa.string(),
}
_UNKNOWN = Ad("")


class _Row(NamedTuple):
    impression: Impression
    recording: Recording
    rank: int
    time: float
    clicked: bool

    @property
    def candidate_features(self) -> dict[str, Any]:
        sent = self.recording.candidate_features
        return (sent[self.rank] if sent else None) or _UNKNOWN.features


class ServedRows:
    """Makes log rows, with the live spec's column names.

    A column such as `bid` gains `served_` in front if a feature has its name.
    """

    def __init__(self, workspace: Workspace, window_seconds: float, now: float) -> None:
        self._workspace = workspace
        self._window = window_seconds
        self._now = now
        self._reader = RecordingReader(workspace.files)
        self._cards = {card.id: card for card in model_cards(workspace)}
        self._trained = cache(self._read_trained)
        live = model_card(workspace)
        self._declared = Declarations(list(self._cards.values()), live.id).features
        data = live.schema.data
        features = {name: _TYPES[feature.kind.cell] for name, feature in self._declared.items()}
        roles = {"time": data.time, "user_id": data.user_id, "ad_id": data.ad_id, "label": data.label}
        named = {role: name for role, name in (roles | {POSITION: data.position}).items() if name}
        taken = {*features, *named.values()}
        self.columns = {name: f"served_{name}" if name in taken else name for name in _FIXED_COLUMNS} | named
        self.schema = pa.schema(
            features | {self.columns[role]: kind for role, kind in _FIXED_COLUMNS.items()}
        )

    def join(self, impressions: Sequence[Impression], counts: Counter[str]) -> pa.RecordBatch:
        rows = list(self._closed(impressions, counts))
        versions = self._workspace.ads.versions({row.impression.ad_id for row in rows})
        ads = [_as_served(versions.get(row.impression.ad_id, []), row.recording) for row in rows]
        fixed = [self._fixed_values(row, ad) for row, ad in zip(rows, ads, strict=True)]
        facts = {role: [known[role] for known in fixed] for role in _FIXED_COLUMNS if role != _AT_POSITION}
        facts[_AT_POSITION] = self._at_positions(facts["served_pctr"], facts[POSITION], facts["model"])
        columns = self._features("request", [row.recording.features for row in rows])
        columns |= self._features("candidate", [row.candidate_features for row in rows])
        columns |= self._features("ad", [ad.features for ad in ads])
        columns |= {self.columns[role]: values for role, values in facts.items()}
        return pa.RecordBatch.from_pydict(columns, self.schema)

    def _closed(self, impressions: Sequence[Impression], counts: Counter[str]) -> Iterator[_Row]:
        """The impressions that are on record, and whose click window has closed."""
        for request_id, shown_together in groupby(impressions, attrgetter("request_id")):
            recording = self._reader.find(request_id)
            for impression in shown_together:
                if recording is None or impression.ad_id not in recording.ad_ids:
                    counts["unrecorded"] += 1
                    continue
                shown, clicked_at = impression.shown, impression.clicked
                time = min(recording.time, clicked_at or 0.0) if shown is None else shown
                if time + self._window > self._now:
                    counts["open"] += 1
                    continue
                clicked = clicked_at is not None and clicked_at - time <= self._window
                counts["late_clicks"] += clicked_at is not None and not clicked
                # An ad that was ranked once for each of several bids was shown for its best.
                yield _Row(impression, recording, recording.ad_ids.index(impression.ad_id), time, clicked)

    def _features(self, side: Side, records: list[dict[str, Any]]) -> dict[str, Any]:
        """One side's feature columns. Many rows share a request or an ad, so each is converted once."""
        distinct = {id(record): record for record in records}
        place_of = {key: place for place, key in enumerate(distinct)}
        places, columns = pa.array([place_of[id(record)] for record in records], pa.int64()), {}
        for name, feature in self._declared.items():
            if feature.side != side:
                continue
            missing = _EMPTY[feature.kind.cell] if side == "ad" else None
            values = (feature.kind.parse_stored(record.get(name)) for record in distinct.values())
            kind = self.schema.field(name).type
            filled = [missing if value is None else value for value in values]
            columns[name] = pa.array(filled, kind).take(places)
        return columns

    def _fixed_values(self, row: _Row, ad: Ad) -> dict[str, Any]:
        impression, recording, rank, time, clicked = row
        ids, _ = self._trained(recording.model)
        return {
            "time": time,
            "user_id": recording.user_id,
            "ad_id": impression.ad_id,
            "label": int(clicked),
            "request_id": impression.request_id,
            "model": recording.model,
            "served_pctr": struct.unpack_from("<d", recording.pctr, 8 * rank)[0],
            "bid": struct.unpack_from("<d", recording.bids, 8 * rank)[0],
            "bid_type": "cpm" if rank in recording.cpm_ranks else "cpc",
            POSITION: impression.position,
            "charge": (impression.impression_charge or 0.0) + (impression.click_charge or 0.0),
            "new_ad": not trained_row(Ad(impression.ad_id, {}, ad.image_sha256), ids),
            IMAGE_HASH: ad.image_sha256 or "",
        }

    def _at_positions(self, served: list[float], logged: list[int | None], models: list[str]) -> list[float]:
        pctr, positions = np.array(served), np.array(logged, float)
        for model in set(models):
            its = np.array(models) == model
            pctr[its] = self._trained(model)[1].moved(pctr[its], positions[its])
        return list(pctr.tolist())

    def _read_trained(self, model_id: str) -> tuple[Vocabulary, PositionEffects]:
        """The ads and the positions that a model knows. A model that has been pruned knows none."""
        if not (card := self._cards.get(model_id)):
            return Vocabulary(0, is_list=False), PositionEffects({})
        column, bundle = card.schema.data.ad_id, self._workspace.bundles.open(model_id)
        return card.vocabularies(bundle, column)[column], PositionEffects(card.position_effects(bundle))


def _as_served(versions: list[Ad], recording: Recording) -> Ad:
    return next((ad for ad in versions if ad.change <= recording.catalogue_version), _UNKNOWN)
