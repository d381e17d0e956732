"""Uploads: a picture and features become a stored ad, encoded for every model that may score it."""

from collections.abc import Collection, Iterator
from functools import partial
from threading import Lock
from typing import Any

import sqlalchemy as sa

from sightrank.api import AdRecord
from sightrank.encoders import pictures
from sightrank.encoders.runtime import open_encoder
from sightrank.errors import Conflict
from sightrank.features.ads import EncoderVersions
from sightrank.parallel import usable_cores
from sightrank.registry.backfill import ModelsChanged, contents, unless_models_changed
from sightrank.spec import Spec
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import Encoding, content_hash
from sightrank.storage.workspace import Workspace
from sightrank_service.ads.encoder_queue import EncoderQueue
from sightrank_service.runtime.change_feed import ChangeFeed, ServingConfig
from sightrank_service.runtime.metrics import Counter
from sightrank_service.runtime.thread_pool import ThreadPool

MAX_CONCURRENT_UPLOADS = 64
_ENCODE_SECONDS = 60
_ATTEMPTS = 3

Wanted = dict[tuple[str, str], bytes | str]
"""Content, by its encoder and hash."""


def _encoder_versions(config: ServingConfig) -> Iterator[tuple[Spec | None, EncoderVersions]]:
    """The deployed models' encoders or, before any model, the newest codebook."""
    cards = [config.cards[model] for model in config.deployment.models if model in config.cards]
    yield from ((card.spec, card.encoders) for card in cards)
    if not cards:
        yield None, EncoderVersions(codebook=config.newest_codebook)


def shown_codebook(config: ServingConfig) -> str | None:
    """The codebook whose visual IDs an ad's record shows."""
    return next((encoders.codebook for _, encoders in _encoder_versions(config) if encoders.codebook), None)


def ad_record(ad: Ad, codebook: str | None, encoding: Encoding | None) -> AdRecord:
    ids = list(encoding.ids) if encoding else None
    return AdRecord(ad.ad_id, ids, codebook if encoding else None, ad.image_sha256, ad.features)


class Encoders:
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
                self.queues = self.queues | {
                    encoder_id: EncoderQueue(open_encoder(self._workspace, encoder_id))
                }
            return self.queues[encoder_id]

    def update(self, config: ServingConfig) -> None:
        wanted = {
            encoder
            for _, encoders in _encoder_versions(config)
            for encoder in (encoders.codebook, encoders.text_encoder)
            if encoder
        }
        with self._lock:
            retired = [queue for name, queue in self.queues.items() if name not in wanted]
            self.queues = {name: queue for name, queue in self.queues.items() if name in wanted}
        for queue in retired:
            queue.close()
        for encoder_id in wanted:
            self.get(encoder_id)

    @property
    def device(self) -> str | None:
        return min((queue.encoder.device for queue in self.queues.values()), default=None)


class Uploads:
    def __init__(self, workspace: Workspace, feed: ChangeFeed, lookups: Counter) -> None:
        self._workspace = workspace
        self._feed = feed
        # Threads of its own, so that a hung file store holds up no other write.
        stores = ThreadPool("the store", 8, MAX_CONCURRENT_UPLOADS, healthy=lambda: feed.database_answers)
        self._in_stores = partial(stores.run, timeout_seconds=workspace.settings.write_timeout_seconds)
        self._encoding = ThreadPool(
            "encoding", min(4 * usable_cores(), MAX_CONCURRENT_UPLOADS), MAX_CONCURRENT_UPLOADS
        )
        self._lookups = lookups
        self.encoders = Encoders(workspace)

    async def put(
        self, ad_id: str, picture: bytes | None, features: dict[str, Any], advertiser: str | None
    ) -> AdRecord:
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._put(ad_id, picture, features, advertiser)
            except ModelsChanged:
                await self._in_stores(self._feed.sync)
        return await self._put(ad_id, picture, features, advertiser)

    async def _put(
        self, ad_id: str, picture: bytes | None, features: dict[str, Any], advertiser: str | None
    ) -> AdRecord:
        config = self._feed.config
        if not config.cards and not config.newest_codebook:
            raise Conflict("there is no model or codebook yet; run `sightrank train`")
        config.declarations.check("ad", features)
        ad, wanted, found = await self._in_stores(
            partial(self._look_up, config, ad_id, picture, features, advertiser)
        )
        codebook = shown_codebook(config)
        if missing := {key: content for key, content in wanted.items() if key not in found}:
            found |= await self._encoding.run(partial(self._encode, missing), _ENCODE_SECONDS)
        if picture is not None and codebook is None:
            await self._encoding.run(partial(pictures.prepare, picture, 32), _ENCODE_SECONDS)
        await self._in_stores(partial(self._store, ad, picture, found, advertiser, config.deployment.models))
        return ad_record(ad, codebook, found.get((codebook or "", ad.image_sha256 or "")))

    def _look_up(
        self,
        config: ServingConfig,
        ad_id: str,
        picture: bytes | None,
        features: dict[str, Any],
        advertiser: str | None,
    ) -> tuple[Ad, Wanted, dict[tuple[str, str], Encoding]]:
        if advertiser is not None:
            self._workspace.ads.check_owner(ad_id, advertiser)
        ad = Ad(ad_id, features, None if picture is None else content_hash(picture))
        wanted: Wanted = {
            (encoder, sha256): load()
            for spec, encoders in _encoder_versions(config)
            for encoder, loaders in contents(lambda _: picture or b"", spec, encoders, [ad]).items()
            for sha256, load in loaders.items()
        }
        found, encodings = {}, self._workspace.encodings
        for encoder, sha256 in wanted:
            cached = encodings.cached(encoder, sha256)
            if encoding := cached or encodings.of(encoder, sha256):
                found[encoder, sha256] = encoding
            self._lookups.add(1, "redis" if cached else "database" if encoding else "encoder")
        return ad, wanted, found

    def _encode(self, wanted: Wanted) -> dict[tuple[str, str], Encoding]:
        return {key: self.encoders.get(key[0]).encode(content) for key, content in wanted.items()}

    def _store(
        self,
        ad: Ad,
        picture: bytes | None,
        encodings: dict[tuple[str, str], Encoding],
        advertiser: str | None,
        models: Collection[str],
    ) -> None:
        def keep_picture() -> None:
            if picture is not None and not self._workspace.creatives.has(str(ad.image_sha256)):
                self._workspace.creatives.put(picture)

        def check(connection: sa.Connection) -> None:
            unless_models_changed(models)(connection)
            keep_picture()  # again under the lock, since `prune` may have taken an unused copy meanwhile

        keep_picture()
        # Even those that Redis gave: the database may have been restored to a time before them.
        for (encoder, sha256), encoding in encodings.items():
            self._workspace.encodings.put(encoder, {sha256: encoding})
        self._workspace.ads.upload([ad], advertiser, check, claim=True)
        self._feed.sync()
