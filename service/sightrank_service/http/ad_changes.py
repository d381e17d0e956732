"""Turns the JSON of changes to ads into patches, and what came of them into results."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from sightrank import api
from sightrank.errors import SightrankError, TooLarge
from sightrank.limits import MAX_AD_CHANGES
from sightrank.storage.ads import Patch, Patched
from sightrank_service.http.handling import checked_id
from sightrank_service.http.wire import decode


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    """Leaves the changes undecoded, so that a malformed one is refused alone."""

    ads: list[msgspec.Raw]


class _Named(msgspec.Struct):
    ad_id: api.Id


class Changes(NamedTuple):
    """Each change's ID, if it has a readable one, and its patch or else why it is refused."""

    ad_ids: list[str | None]
    patches: list[Patch | SightrankError]


_envelope = msgspec.json.Decoder(_Envelope)
_change = msgspec.json.Decoder(api.AdChange)
_named = msgspec.json.Decoder(_Named)


def patch_of(ad_id: str, change: api.AdPatch | api.AdChange, may_create: bool = False) -> Patch:
    paused = None if change.status is None else change.status == "paused"
    return Patch(ad_id, change.features or {}, paused=paused, may_create=may_create)


def decode_changes(body: bytes) -> Changes:
    items = decode(_envelope, body).ads
    if len(items) > MAX_AD_CHANGES:
        raise TooLarge(f"a call may have at most {MAX_AD_CHANGES} changes", "ads")
    changes = Changes([], [])
    for item in map(bytes, items):
        try:
            change = decode(_change, item)
            # A slip in the ID of an ad to pause must not make a new ad.
            may_create = change.features is not None or change.status is None
            changes.patches.append(patch_of(checked_id(str(change.ad_id), "ad_id"), change, may_create))
            changes.ad_ids.append(str(change.ad_id))
        except SightrankError as error:
            changes.patches.append(error)
            changes.ad_ids.append(_id_of(item))
    return changes


def _id_of(item: bytes) -> str | None:
    try:
        return str(decode(_named, item).ad_id)
    except SightrankError:
        return None


def results_of(
    ad_ids: Sequence[str | None], outcomes: Sequence[Patched | SightrankError]
) -> api.AdChangeResults:
    results = [*map(_result, ad_ids, outcomes)]
    return api.AdChangeResults(sum(result.outcome == "refused" for result in results), results)


def _result(ad_id: str | None, outcome: Patched | SightrankError) -> api.AdChangeResult:
    if isinstance(outcome, SightrankError):
        return api.AdChangeResult(ad_id, "refused", outcome.status, str(outcome), outcome.field)
    before, after = outcome
    if before is None or before.deleted:
        return api.AdChangeResult(ad_id, "created")
    is_same = before.paused == after.paused and before.same_content(after)
    return api.AdChangeResult(ad_id, "unchanged" if is_same else "updated")
