"""Keeps recorded requests within their limits of age and size."""

import time
from collections import Counter

from sightrank.clock import DAY, HOUR
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.recordings import FOLDER
from sightrank_service.feedback.request_ids import hour_at, stamp


class RecordingBudget:
    """Deletes the oldest segments past the limits of age and bytes, or past half of the disk's room."""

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
        for hour in {hour_at(since - 60), hour_at(now)} if self._sizes else {""}:
            self._sizes.pop(hour, None)
            for file in self._files.list(f"{FOLDER}/{hour}"):
                self._sizes[file.key.split("/")[1]] += file.size
        before = self._sizes.total()
        self._limit = min(self._settings.record_max_bytes, (before + self._files.free_bytes()) / 2)
        oldest = now - self._settings.record_retention_days * DAY
        for hour in sorted(self._sizes):
            if hour > hour_at(oldest) and self._sizes.total() <= self._limit:
                break
            self._trim(hour, oldest)
            if not self._sizes[hour] and hour < hour_at(now - HOUR):
                self._files.delete_all(f"{FOLDER}/{hour}")
                del self._sizes[hour]
        return before - self._sizes.total()

    def _trim(self, hour: str, oldest: float) -> None:
        files, doomed = sorted(self._files.list(f"{FOLDER}/{hour}")), []
        self._sizes[hour] = sum(file.size for file in files)
        excess, last_expired = (
            self._sizes.total() - self._limit,
            f"{FOLDER}/{hour_at(oldest)}/{stamp(oldest)}~",
        )
        for file in files:
            if file.key < last_expired or excess > 0:
                doomed.append(file.key)
                self._sizes[hour] -= file.size
                excess -= file.size
        self._files.delete(*doomed)
