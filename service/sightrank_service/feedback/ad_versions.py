"""Remembers ads' current versions for a joiner, since the same ads are shown again and again."""

from collections.abc import Collection, Sequence

from sightrank.storage.ads import AdVersion
from sightrank.storage.database import Head
from sightrank.storage.workspace import Workspace

_MAX_BYTES, _ENTRY_BYTES = 64 << 20, 250


class AdVersions:
    def __init__(self, workspace: Workspace) -> None:
        self._database, self._ads = workspace.database, workspace.ads
        self._current: dict[str, AdVersion] = {}
        self._head: Head | None = None
        self._bytes = 0

    def between(self, ad_ids: Collection[str], first: int, last: int) -> dict[str, Sequence[AdVersion]]:
        """Gives what `Ads.versions` would, and reads only the ads that are unknown here or have changed."""
        self._forget_changed()
        found: dict[str, Sequence[AdVersion]] = {
            ad_id: (version,)
            for ad_id in ad_ids
            if (version := self._current.get(ad_id)) and version.change <= first
        }
        read = self._ads.versions([ad_id for ad_id in ad_ids if ad_id not in found], first, last)
        for ad_id, versions in read.items():
            self._current[ad_id] = versions[-1]
            self._bytes += _ENTRY_BYTES + len(versions[-1].features)
        return found | read

    def _forget_changed(self) -> None:
        head, topics = self._database.since(self._head)
        if self._head is None or topics is None or self._bytes > _MAX_BYTES:
            self._current, self._bytes = {}, 0
        elif topics - {"users"}:
            for ad in (ad for page in self._ads.changed(self._head.change) for ad in page):
                self._current.pop(ad.ad_id, None)
        self._head = head
