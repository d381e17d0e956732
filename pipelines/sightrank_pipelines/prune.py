"""`prune`: removes what has outlived its retention setting."""

import shutil
import time
from collections import defaultdict

import sqlalchemy as sa

from sightrank.clock import DAY
from sightrank.parallel import batched
from sightrank.registry.model_card import model_cards
from sightrank.registry.promotion import read_file_ads
from sightrank.storage import schema
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.impression_retention import enforce_limits, erase_users, remove_leftovers
from sightrank_service.feedback.impression_rows import write_files
from sightrank_service.feedback.recording_budget import RecordingBudget

_ABANDONED_DAYS = 7


def prune(workspace: Workspace) -> dict[str, int]:
    settings, now = workspace.settings, time.time()
    # Files go first: on a full disk that makes the room which the other steps need.
    removed = {"events": enforce_limits(workspace), "recorded_bytes": RecordingBudget(workspace).enforce()}
    remove_leftovers(workspace)
    past, changes, delete = schema.past_ads, schema.changes, workspace.database.delete_in_steps
    # A replaced version matters for as long as a request that saw it may be on record.
    removed["ad_versions"] = delete(
        past.c.ad_id, past.c.replaced < now - settings.record_retention_days * DAY
    )
    newest = sa.select(schema.state.c.change).scalar_subquery()
    removed["changes"] = delete(changes.c.change, (changes.c.time < now - DAY) & (changes.c.change < newest))
    removed["bundles"] = _prune_bundles(workspace, now - settings.model_retention_days * DAY)
    removed["creatives"] = _prune_creatives(workspace, now - settings.creative_retention_days * DAY)
    for folder in workspace.folder.glob("cache/.partial-*"):
        if folder.stat().st_mtime < now - _ABANDONED_DAYS * DAY:
            shutil.rmtree(folder)
    write_files(workspace, however_few=True)
    removed["events"] += enforce_limits(workspace)
    erase_users(workspace)
    return removed


def _prune_bundles(workspace: Workspace, oldest: float) -> int:
    """Keeps the deployed models, recent bundles, the newest encoders, and the encoders of kept models."""
    listings = workspace.bundles.listings()
    kept = {*workspace.deployments.current().models, *(b.id for b in listings if b.created >= oldest)}
    kept |= {*workspace.bundles.ids("codebook")[:1], *workspace.bundles.ids("text")[:1]}
    for listing in listings:
        if listing.kind == "model" and listing.id in kept:
            kept |= {listing.details["pins"]["codebook"], listing.details["pins"]["text_encoder"]}
    doomed = {listing.id for listing in listings if listing.kind != "retired"} - kept
    bundles, retired = schema.bundles, _last_to_declare(workspace, doomed)
    with workspace.database.change() as (connection, _):
        connection.execute(bundles.update().where(bundles.c.id.in_(retired)).values(kind="retired"))
        connection.execute(bundles.delete().where(bundles.c.id.in_(doomed - retired)))
        for column in (schema.promotions.c.model, schema.encodings.c.encoder):
            connection.execute(column.table.delete().where(column.in_(doomed)))
    # A folder that the database does not list is left over from a publication that was killed.
    written: dict[str, float] = defaultdict(float)
    for file in workspace.files.list("bundles"):
        bundle_id = file.key.split("/")[1]
        written[bundle_id] = max(written[bundle_id], file.modified)
    abandoned = {name for name, moment in written.items() if name not in kept and moment < time.time() - DAY}
    for bundle_id in doomed | abandoned:
        workspace.files.delete_all(f"bundles/{bundle_id}")
    return len(doomed | abandoned)


def _last_to_declare(workspace: Workspace, doomed: set[str]) -> set[str]:
    """The doomed models without which callers who still send some feature would be refused."""
    cards, last = model_cards(workspace) + model_cards(workspace, kind="retired"), set()
    declared: set[tuple[str, str]] = set()
    for card in sorted(cards, key=lambda card: card.id in doomed):
        names = {(feature.side, name) for name, feature in card.schema.features.items()}
        names |= {("ad", column) for column in card.details.ad_columns}
        if card.id in doomed and not names <= declared:
            last.add(card.id)
        declared |= names
    return last


def _prune_creatives(workspace: Workspace, oldest: float) -> int:
    """Keeps pictures that an ad, a kept version of one, or a kept model's file of ads uses."""
    stale = [file for file in workspace.files.list("creatives") if file.modified < oldest]
    cards = model_cards(workspace) if stale else []
    used = {ad.image_sha256 for card in cards for ad in read_file_ads(workspace.bundles.open(card.id))}
    removed: set[str] = set()
    used.update(ad.image_sha256 for page in (workspace.ads.changed() if stale else ()) for ad in page)
    # Only a few are deleted at a time, since every other writer waits meanwhile.
    for batch in batched((file for file in stale if file.key.rpartition("/")[2] not in used), 20):
        hashes = {file.key: file.key.rpartition("/")[2] for file in batch}
        # Under the writers' lock, no upload can start to use a picture between the check and the deletion.
        with workspace.database.change("ads") as (connection, _):
            for column in (schema.ads.c.image_sha256, schema.past_ads.c.image_sha256):
                used.update(connection.scalars(sa.select(column).where(column.in_(hashes.values()))))
            workspace.files.delete(*(key for key, sha256 in hashes.items() if sha256 not in used))
            removed |= set(hashes.values()) - used
    return len(removed)
