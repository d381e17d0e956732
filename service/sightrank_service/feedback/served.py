"""Finds how an ad was served: its request's record, and the version of the ad that the scorer had."""

import struct
from bisect import bisect_right
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import NamedTuple

import msgspec

from sightrank.storage.ads import AdVersion
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.recordings import Recording, RecordingReader
from sightrank_service.feedback.trained_models import TrainedModels

Key = tuple[str, str]
"""An impression's request ID and ad ID."""

_UNKNOWN_AD = AdVersion(0, "{}", None)
_double, _float = struct.Struct("<d").unpack_from, struct.Struct("<f").unpack_from
_json = msgspec.json.Encoder().encode


class Served(msgspec.Struct, array_like=True, gc=False):
    """`factor` is the live correction of `model_pctr`. The features are JSON, as they were sent."""

    scored: float
    model: str
    user_id: str | None
    factor: float
    model_pctr: float
    bid: float
    is_cpm: bool
    new_ad: bool
    image_sha256: str | None
    request_features: bytes
    candidate_features: bytes
    ad_features: str


class Found(NamedTuple):
    """`unwritten` has the requests whose segment is not in the file store: not yet, or not any more."""

    served: dict[Key, Served]
    unwritten: set[str]


class ServedAds:
    def __init__(self, workspace: Workspace, models: TrainedModels) -> None:
        self._ads, self._models, self._records = workspace.ads, models, RecordingReader(workspace.files)

    def find(self, wanted: Mapping[str, Collection[str]]) -> Found:
        """`wanted` has the ads of each request. One that its request did not rank is not found."""
        found, requests = Found({}, set(wanted)), []
        for request_id, recording in self._records.find(wanted):
            found.unwritten.remove(request_id)
            if recording:
                ranked = recording.ad_ids
                # An ad that was ranked once for each of several bids was shown for its best.
                ranks = {ad_id: ranked.index(ad_id) for ad_id in wanted[request_id] if ad_id in ranked}
                ranked.clear()  # they are most of a record's memory
                requests.append((request_id, recording, ranks))
        if not requests:
            return found
        seen = [recording.catalogue_version for _, recording, _ in requests]
        versions = self._ads.versions({ad for _, _, ranks in requests for ad in ranks}, min(seen), max(seen))
        for request_id, recording, ranks in requests:
            features = _json(recording.features)
            for ad_id, rank in ranks.items():
                known = versions.get(ad_id, ())
                place = bisect_right(known, recording.catalogue_version, key=itemgetter(0))
                ad = known[place - 1] if place else _UNKNOWN_AD
                found.served[request_id, ad_id] = self._served(recording, features, rank, ad_id, ad)
        return found

    def _served(self, recording: Recording, features: bytes, rank: int, ad_id: str, ad: AdVersion) -> Served:
        (pctr,), sent = _double(recording.model_pctr, 8 * rank), recording.candidate_features
        return Served(
            recording.time,
            recording.model,
            recording.user_id,
            _float(recording.factors, 4 * rank)[0] if recording.factors else 1.0,
            pctr,
            _double(recording.bids, 8 * rank)[0],
            rank in recording.cpm_ranks,
            not self._models.get(recording.model).row_of(ad_id, ad.image_sha256),
            ad.image_sha256,
            features,
            _json(sent[rank]) if sent and sent[rank] else b"{}",
            ad.features,
        )
