"""Finds how an ad was served: its request's record, and the version of the ad that the scorer had."""

import struct
from bisect import bisect_right
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import NamedTuple

import msgspec

from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.ad_versions import AdVersions
from sightrank_service.feedback.recordings import Recording, RecordingReader
from sightrank_service.feedback.trained_models import TrainedModels

Key = tuple[str, str]
"""An impression's request ID and ad ID."""

_NO_FEATURES = msgspec.msgpack.encode(None)
_change = itemgetter(0)
_double, _float = struct.Struct("<d").unpack_from, struct.Struct("<f").unpack_from


class Served(msgspec.Struct, array_like=True, gc=False):
    """`factor` is the live correction of `model_pctr`. An ad's features are JSON, the others MessagePack."""

    scored: float
    model: str
    user_id: str | None
    factor: float
    model_pctr: float
    bid: float
    is_cpm: bool
    request_features: bytes
    candidate_features: bytes
    ad_features: str = "{}"
    image_sha256: str | None = None
    new_ad: bool = True


class Found(NamedTuple):
    """`unwritten` has the requests whose segment is not in the file store: not yet, or not any more."""

    served: dict[Key, Served]
    unwritten: set[str]


class ServedAds:
    def __init__(self, workspace: Workspace, models: TrainedModels) -> None:
        self._versions, self._records = AdVersions(workspace), RecordingReader(workspace.files)
        self._models = models

    def find(self, wanted: Mapping[str, Collection[str]]) -> Found:
        """`wanted` has the ads of each request. One that its request did not rank is not found."""
        found, versions_seen = Found({}, set(wanted)), []
        for request_id, recording in self._records.find(wanted):
            found.unwritten.remove(request_id)
            for ad_id in wanted[request_id]:
                if recording and (served := _served(recording, ad_id)):
                    found.served[request_id, ad_id] = served
                    versions_seen.append(recording.catalogue_version)
        if versions_seen:
            versions = self._versions.between(
                {ad_id for _, ad_id in found.served}, min(versions_seen), max(versions_seen)
            )
            for ((_, ad_id), served), seen in zip(found.served.items(), versions_seen, strict=True):
                known = versions.get(ad_id, ())
                if place := bisect_right(known, seen, key=_change):
                    _, served.ad_features, served.image_sha256 = known[place - 1]
                served.new_ad = not self._models.get(served.model).row_of(ad_id, served.image_sha256)
        return found


def _served(recording: Recording[msgspec.Raw], ad_id: str) -> Served | None:
    """What the record alone says. An ad that was ranked for several bids was shown for its best."""
    try:
        rank = recording.ad_ids.index(ad_id)
    except ValueError:
        return None
    return Served(
        recording.time,
        recording.model,
        recording.user_id,
        _float(recording.factors, 4 * rank)[0] if recording.factors else 1.0,
        _double(recording.model_pctr, 8 * rank)[0],
        _double(recording.bids, 8 * rank)[0],
        rank in recording.cpm_ranks,
        bytes(recording.features),
        bytes(recording.candidate_features[rank]) if recording.candidate_features else _NO_FEATURES,
    )
