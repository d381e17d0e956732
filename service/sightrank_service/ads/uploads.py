"""Uploads: a picture and features become a stored ad, encoded for every model that may score it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from threading import Lock
from typing import NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from sightrank.api import AdRecord
from sightrank.encoders import pictures
from sightrank.encoders.runtime import open_encoder
from sightrank.errors import Conflict
from sightrank.features.ads import EncoderVersions
from sightrank.features.schema import Schema
from sightrank.parallel import usable_cores
from sightrank.registry.backfill import ModelsChanged, contents, unless_models_changed
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import Encoding, content_hash
from sightrank.storage.workspace import Workspace
from sightrank_service.ads.encoder_queue import EncoderQueue
from sightrank_service.runtime.change_feed import ChangeFeed, ServingConfig
from sightrank_service.runtime.metrics import ServiceMetrics
from sightrank_service.runtime.thread_pool import ThreadPool

T = TypeVar("T")

MAX_CONCURRENT_UPLOADS = 128
"""For all keys together. One key may have half."""
_ENCODE_SECONDS = 60
_ATTEMPTS = 3

# Both go by an encoder's ID and a content hash.
Wanted = dict[tuple[str, str], bytes | str]
Found = dict[tuple[str, str], Encoding]


class Upload(NamedTuple):
    ad: Ad
    picture: bytes | None
    advertiser: str | None


def _encoder_versions(config: ServingConfig) -> Iterator[tuple[Schema | None, EncoderVersions]]:
    """The deployed models' encoders or, before any model, the newest codebook."""
    cards = [config.cards[model] for model in config.deployment.models if model in config.cards]
    yield from ((card.schema, card.encoders) for card in cards)
    if not cards:
        yield None, EncoderVersions(codebook=config.newest_codebook)


def shown_codebook(config: ServingConfig) -> str | None:
    """The codebook whose visual IDs an ad's record shows."""
    return next((encoders.codebook for _, encoders in _encoder_versions(config) if encoders.codebook), None)


def ad_record(ad: Ad, codebook: str | None, encoding: Encoding | None) -> AdRecord:
    ids = list(encoding.ids) if encoding else None
    return AdRecord(ad.ad_id, ids, codebook if encoding else None, ad.image_sha256, ad.features)


class LoadedEncoders:
    """The encoders that this process has loaded."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lock = Lock()
        self.queues: dict[str, EncoderQueue] = {}

    def get(self, encoder_id: str) -> EncoderQueue:
        if queue := self.queues.get(encoder_id):
            return queue
        with self._lock:
            if encoder_id not in self.queues:
                queue = EncoderQueue(open_encoder(self._workspace, encoder_id))
                self.queues = self.queues | {encoder_id: queue}
            return self.queues[encoder_id]

    def update(self, config: ServingConfig) -> None:
        wanted = {name for _, each in _encoder_versions(config) for name in each.bundles}
        with self._lock:
            retired = [queue for name, queue in self.queues.items() if name not in wanted]
            self.queues = {name: queue for name, queue in self.queues.items() if name in wanted}
        for queue in retired:
            queue.close()
        for encoder_id in wanted:
            self.get(encoder_id)

    def waiting(self) -> int:
        return sum(queue.depth for queue in self.queues.values())

    @property
    def device(self) -> str | None:
        return min((queue.encoder.device for queue in self.queues.values()), default=None)


class Uploads:
    def __init__(self, workspace: Workspace, feed: ChangeFeed, metrics: ServiceMetrics) -> None:
        self._workspace = workspace
        self._feed = feed
        # Uploads have their own threads, so that a hung file store holds up no other write.
        stores = ThreadPool("the store", 8, MAX_CONCURRENT_UPLOADS, feed.database_answers)
        self._in_stores = partial(stores.run, timeout_seconds=workspace.settings.write_timeout_seconds)
        turns = min(4 * usable_cores(), MAX_CONCURRENT_UPLOADS // 2)
        self._turns: dict[str | None, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(turns))
        self._encoding = ThreadPool("encoding", 2 * turns, MAX_CONCURRENT_UPLOADS)
        self._lookups = metrics.encodings
        self.encoders = LoadedEncoders(workspace)

    async def put(self, ad: Ad, picture: bytes | None, advertiser: str | None) -> AdRecord:
        """Stores an ad. If a promotion begins meanwhile, it encodes the ad again for the new model."""
        sha256 = None if picture is None else await asyncio.to_thread(content_hash, picture)
        upload = Upload(msgspec.structs.replace(ad, image_sha256=sha256), picture, advertiser)
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._put(upload)
            except ModelsChanged:
                await self._in_stores(self._feed.sync)
        return await self._put(upload)

    async def _put(self, upload: Upload) -> AdRecord:
        config, (ad, picture, advertiser) = self._feed.config, upload
        if not config.cards and not config.newest_codebook:
            raise Conflict("there is no model or codebook yet; run `sightrank train`")
        config.declarations.check("ad", ad.features)
        wanted, found = await self._in_stores(partial(self._look_up, upload, config))
        codebook = shown_codebook(config)
        if missing := {key: content for key, content in wanted.items() if key not in found}:
            found |= await self._in_turn(advertiser, partial(self._encode, missing))
        if picture is not None and codebook is None:
            await self._in_turn(advertiser, partial(pictures.prepare, picture, 32))
        await self._in_stores(partial(self._store, upload, found, config.deployment.models))
        return ad_record(ad, codebook, found.get((codebook or "", ad.image_sha256 or "")))

    async def _in_turn(self, advertiser: str | None, job: Callable[[], T]) -> T:
        """Runs a job on the encoding threads, of which one advertiser's slow pictures can hold only half."""
        async with self._turns[advertiser]:
            return await self._encoding.run(job, _ENCODE_SECONDS)

    def _look_up(self, upload: Upload, config: ServingConfig) -> tuple[Wanted, Found]:
        """What the deployed models need encoded, and the encodings that are already stored."""
        ad, picture, advertiser = upload
        if advertiser is not None:
            self._workspace.ads.check_owner(ad.ad_id, advertiser)
        wanted: Wanted = {
            (encoder, sha256): load()
            for schema, encoders in _encoder_versions(config)
            for encoder, loaders in contents(lambda _: picture or b"", schema, encoders, [ad]).items()
            for sha256, load in loaders.items()
        }
        found, encodings = {}, self._workspace.encodings
        for encoder, sha256 in wanted:
            cached = encodings.cached(encoder, sha256)
            if encoding := cached or encodings.of(encoder, sha256):
                found[encoder, sha256] = encoding
            self._lookups("redis" if cached else "database" if encoding else "encoder").inc()
        return wanted, found

    def _encode(self, wanted: Wanted) -> Found:
        return {key: self.encoders.get(key[0]).encode(content) for key, content in wanted.items()}

    def _store(self, upload: Upload, encodings: Found, models: Collection[str]) -> None:
        ad, picture, advertiser = upload

        def keep_picture() -> None:
            if picture is not None and not self._workspace.creatives.has(str(ad.image_sha256)):
                self._workspace.creatives.put(picture)

        def check(connection: sa.Connection) -> None:
            unless_models_changed(models)(connection)
            keep_picture()  # again under the lock, since `prune` may have taken an unused copy meanwhile

        keep_picture()
        # Those from Redis are stored too, since the database may have been restored to a time before them.
        for (encoder, sha256), encoding in encodings.items():
            self._workspace.encodings.put(encoder, {sha256: encoding})
        self._workspace.ads.upload([ad], advertiser, check, claim=True)
        self._feed.sync()
