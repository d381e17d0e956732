"""A workspace: one deployment's database, files and cache, opened together."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sightrank.settings import Settings
from sightrank.storage.ad_counts import AdCounts
from sightrank.storage.ads import Ads
from sightrank.storage.bundles import Bundles
from sightrank.storage.cache import Cache
from sightrank.storage.creatives import Creatives
from sightrank.storage.database import Database
from sightrank.storage.deployments import Deployments
from sightrank.storage.encodings import Encodings
from sightrank.storage.evidence import Evidence
from sightrank.storage.files import open_files
from sightrank.storage.impressions import Impressions
from sightrank.storage.inbox import Inbox
from sightrank.storage.joins import Joins
from sightrank.storage.keys import Keys
from sightrank.storage.outcomes import Outcomes
from sightrank.storage.users import Users


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = settings.workspace.absolute()
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.cache = Cache(settings.redis_url.get_secret_value() if settings.redis_url else None)
        self.files = open_files(settings.storage_url, self.folder)
        default_url = f"sqlite:///{self.folder / 'sightrank.db'}"
        url = settings.database_url.get_secret_value() if settings.database_url else default_url
        self.database = Database(url, on_change=self.cache.notify)

        self.ad_counts = AdCounts(self.database)
        self.ads = Ads(self.database)
        self.bundles = Bundles(self.database, self.files)
        self.creatives = Creatives(self.files)
        self.deployments = Deployments(self.database)
        self.encodings = Encodings(self.database, self.cache)
        self.evidence = Evidence(self.database)
        self.impressions = Impressions(self.database)
        self.inbox = Inbox(self.database)
        self.joins = Joins(self.database)
        self.keys = Keys(self.database)
        self.outcomes = Outcomes(self.database)
        self.users = Users(self.database, self.cache)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the workspace's disk, since /tmp may be memory. `prune` clears leftovers."""
        (cache := self.folder / "cache").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=cache) as folder:
            yield Path(folder)
