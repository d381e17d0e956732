"""Removes joined rows: those past the limits of age and size, and those of deleted users."""

import time

import pyarrow.parquet as pq
import structlog

from sightrank.clock import DAY
from sightrank.parallel import batched
from sightrank.storage.impressions import FOLDER, ImpressionFile
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.impression_rows import are_erased, blanked, fetched, store

_DISK_SHARE, _DISK_SHARE_UNBUILT = 0.5, 0.9
_FILES_AT_A_TIME = 16

log = structlog.get_logger()


def enforce_limits(workspace: Workspace) -> int:
    """Returns how many impressions went. Files that a log already holds go first, and then the oldest."""
    settings, listed = workspace.settings, workspace.impressions.files()
    oldest, size = time.time() - settings.event_retention_days * DAY, sum(file.size for file in listed)
    room, doomed = size + workspace.files.free_bytes(), []
    kept = [file for file in listed if not file.is_dropped]
    for file in sorted(kept, key=lambda file: (file.written >= oldest, not file.built)):
        limit = min(settings.event_max_bytes, room * (_DISK_SHARE if file.built else _DISK_SHARE_UNBUILT))
        if file.written < oldest or size > limit:
            doomed.append(file)
            size -= file.size
    # The files go first, since a full disk may leave the database no room to write.
    workspace.files.delete(*(file.key for file in doomed))
    count_as_dropped(workspace, [file for file in doomed if not file.built])
    forgotten = [
        file for file in listed if file.is_dropped and (file.built or file.written < oldest - 30 * DAY)
    ]
    workspace.impressions.unlist(
        [file.key for file in (*forgotten, *(file for file in doomed if file.built))]
    )
    return sum(file.impressions for file in doomed)


def count_as_dropped(workspace: Workspace, files: list[ImpressionFile]) -> None:
    """Notes the loss of files that no build took. They stay listed, so that the next build reports it."""
    if lost := workspace.impressions.update([file.key for file in files], size=0):
        log.error("impressions were dropped before `events build` took them", impressions=lost)
        with workspace.joins.locked() as (connection, _):
            workspace.joins.count(connection, dropped=lost)


def erase_users(workspace: Workspace) -> None:
    """Rewrites the files that have a row of a user who was deleted after they were written."""
    files = [file for file in workspace.impressions.files() if not file.is_dropped]
    erasures = workspace.users.erasures(after=min((file.erased_through for file in files), default=-1))
    for some in batched(
        (file for file in files if file.erased_through < erasures.last_change), _FILES_AT_A_TIME
    ):
        with fetched(workspace, some) as paths:
            for key, path in paths.items():
                if are_erased(pq.read_table(path, columns=["user_id", "scored"]), erasures).any():
                    size = store(workspace, key, blanked(pq.read_table(path), erasures))
                    workspace.impressions.update([key], size=size)
        workspace.impressions.update([file.key for file in some], erased_through=erasures.last_change)


def remove_leftovers(workspace: Workspace) -> None:
    """Deletes the files that a killed joiner wrote and never listed."""
    now, stored = time.time(), list(workspace.files.list(FOLDER))
    listed = {file.key for file in workspace.impressions.files()}
    workspace.files.delete(
        *(file.key for file in stored if file.key not in listed and file.modified < now - DAY)
    )
