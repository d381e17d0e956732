"""Removes what has outlived its retention setting."""

import shutil
import time
from collections import Counter, defaultdict

import sqlalchemy as sa

from sightrank.model_card import model_cards
from sightrank.promotion import read_file_ads
from sightrank.storage import schema
from sightrank.storage.database import batched
from sightrank.workspace import Workspace
from sightrank_service.loop.recordings import FOLDER, HOUR_FORMAT

_DAY = 86_400
_ABANDONED_DAYS = 7


def _hour(moment: float) -> str:
    return time.strftime(HOUR_FORMAT, time.gmtime(max(moment, 0)))


class RecordingBudget:
    """Holds recorded requests to their limits of age and bytes, and to half of the disk's room."""

    def __init__(self, workspace: Workspace) -> None:
        self._files = workspace.files
        self._settings = workspace.settings
        self._sizes: Counter[str] = Counter()
        self._checked = 0.0
        self._limit = float(self._settings.record_max_bytes)
        self.written = 0

    def enforce_if_due(self) -> None:
        if self.written > self._limit / 50 or time.time() - self._checked > 60:
            self.enforce()

    def enforce(self) -> int:
        """Returns the bytes freed. After the first call, only the latest hours are listed again."""
        now, since = time.time(), self._checked
        self._checked, self.written = now, 0
        for hour in {_hour(since - 60), _hour(now)} if self._sizes else {""}:
            self._sizes.pop(hour, None)
            for file in self._files.list(f"{FOLDER}/{hour}"):
                self._sizes[file.key.split("/")[1]] += file.size
        before = self._sizes.total()
        self._limit = min(self._settings.record_max_bytes, (before + self._files.free_bytes()) / 2)
        oldest = now - self._settings.record_retention_days * _DAY
        for hour in sorted(self._sizes):
            if hour > _hour(oldest) and self._sizes.total() <= self._limit:
                break
            self._trim(hour, oldest)
            if not self._sizes[hour] and hour < _hour(now - 3600):
                self._files.delete_all(f"{FOLDER}/{hour}")
                del self._sizes[hour]
        return before - self._sizes.total()

    def _trim(self, hour: str, oldest: float) -> None:
        files = sorted(self._files.list(f"{FOLDER}/{hour}"))
        self._sizes[hour] = sum(file.size for file in files)
        for file in files:
            if hour < _hour(oldest) or file.modified < oldest or self._sizes.total() > self._limit:
                self._files.delete(file.key)
                self._sizes[hour] -= file.size


def prune(workspace: Workspace) -> dict[str, int]:
    settings, now = workspace.settings, time.time()
    removed = {"recorded_bytes": RecordingBudget(workspace).enforce()}
    events, past, changes = schema.events, schema.past_ads, schema.changes
    newest = sa.select(schema.state.c.change).scalar_subquery()
    expired = {
        "events": events.delete().where(events.c.received < now - settings.event_retention_days * _DAY),
        # A replaced version matters for as long as a request that saw it may be on record.
        "ad_versions": past.delete().where(past.c.replaced < now - settings.record_retention_days * _DAY),
        "changes": changes.delete().where(changes.c.time < now - _DAY, changes.c.change < newest),
    }
    for name, statement in expired.items():
        with workspace.database.connect() as connection:
            removed[name] = connection.execute(statement).rowcount
    removed["bundles"] = _prune_bundles(workspace, now - settings.model_retention_days * _DAY)
    removed["creatives"] = _prune_creatives(workspace, now - settings.creative_retention_days * _DAY)
    for folder in workspace.folder.glob("cache/.partial-*"):
        if folder.stat().st_mtime < now - _ABANDONED_DAYS * _DAY:
            shutil.rmtree(folder)
    return removed


def _prune_bundles(workspace: Workspace, oldest: float) -> int:
    """Keeps the deployed models, recent bundles, the newest encoders, and whatever a kept model pins."""
    listings = workspace.bundles.listings()
    kept = {
        *workspace.deployments.current().models,
        *(item.id for item in listings if item.created >= oldest),
    }
    kept |= {*workspace.bundles.ids("codebook")[:1], *workspace.bundles.ids("text")[:1]}
    for listing in listings:
        if listing.kind == "model" and listing.id in kept:
            kept |= {listing.details["pins"]["codebook"], listing.details["pins"]["text_encoder"]}
    doomed = {listing.id for listing in listings} - kept
    with workspace.database.change() as (connection, _):
        for column in (schema.bundles.c.id, schema.promotions.c.model, schema.encodings.c.encoder):
            connection.execute(column.table.delete().where(column.in_(doomed)))
    # A folder that the database does not list is left over from a publication that was killed.
    written: dict[str, float] = defaultdict(float)
    for file in workspace.files.list("bundles"):
        bundle_id = file.key.split("/")[1]
        written[bundle_id] = max(written[bundle_id], file.modified)
    abandoned = {name for name, moment in written.items() if name not in kept and moment < time.time() - _DAY}
    for bundle_id in doomed | abandoned:
        workspace.files.delete_all(f"bundles/{bundle_id}")
    return len(doomed | abandoned)


def _prune_creatives(workspace: Workspace, oldest: float) -> int:
    """Keeps pictures that an ad, a kept version of one, or a kept model's file of ads uses."""
    stale = [file for file in workspace.files.list("creatives") if file.modified < oldest]
    used = {
        ad.image_sha256
        for card in (model_cards(workspace) if stale else ())
        for ad in read_file_ads(workspace.bundles.open(card.id))
    }
    removed = 0
    used.update(ad.image_sha256 for page in (workspace.ads.changed() if stale else ()) for ad in page)
    # Few at a time, since every other writer waits while S3 deletes them.
    for batch in batched((file for file in stale if file.key.rpartition("/")[2] not in used), 20):
        keys = {file.key.rpartition("/")[2]: file.key for file in batch}
        # Under the writers' lock, no upload can start to use a picture between the check and the deletion.
        with workspace.database.change("ads") as (connection, _):
            for column in (schema.ads.c.image_sha256, schema.past_ads.c.image_sha256):
                used.update(connection.scalars(sa.select(column).where(column.in_(keys))))
            for sha256 in keys.keys() - used:
                workspace.files.delete(keys[sha256])
                removed += 1
    return removed
