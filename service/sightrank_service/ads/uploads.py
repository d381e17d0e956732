"""Uploads and patches: pictures and features become stored ads, encoded for every model that may score it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from threading import Lock
from typing import NamedTuple, TypeVar

import sqlalchemy as sa
from msgspec.structs import replace

from sightrank.encoders import pictures
from sightrank.encoders.runtime import open_encoder
from sightrank.errors import Conflict, SightrankError
from sightrank.features.ads import EncoderVersions
from sightrank.features.schema import Schema
from sightrank.parallel import batched, usable_cores
from sightrank.registry.backfill import Contents, ModelsChanged, contents, unless_models_changed
from sightrank.registry.declarations import Declarations
from sightrank.storage.ads import Ad, Check, Patch, Patched
from sightrank.storage.encodings import Encoding, content_hash
from sightrank.storage.workspace import Workspace
from sightrank_service.ads.encoder_queue import EncoderQueue
from sightrank_service.runtime.change_feed import ChangeFeed, ServingConfig
from sightrank_service.runtime.metrics import ServiceMetrics
from sightrank_service.runtime.thread_pool import ThreadPool

T = TypeVar("T")

MAX_CONCURRENT_UPLOADS = 128
"""For all keys together. One key may have half."""
_ENCODE_SECONDS, _ENCODE_STEP = 60, 32
_ATTEMPTS = 3


class _Content(NamedTuple):
    """What a write brings that models may need encoded: these ads' texts, and at most one picture."""

    ads: Sequence[Ad]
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
        # One advertiser's large calls go one at a time, so that they cannot take every thread.
        self._bulk_turns: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._encoding = ThreadPool("encoding", 2 * turns, MAX_CONCURRENT_UPLOADS)
        self._lookups = metrics.encodings
        self.encoders = LoadedEncoders(workspace)

    async def put(self, ad: Ad, picture: bytes | None, advertiser: str | None) -> Ad:
        """Replaces an ad's features and picture, and returns it as stored."""
        ads = self._workspace.ads
        self._declarations().check("ad", ad.features)
        ad = replace(ad, image_sha256=await _hash_of(picture))
        if advertiser is not None:  # before the picture is encoded, as well as when the ad is stored
            await self._in_stores(partial(ads.check_owner, ad.ad_id, advertiser))

        def commit(check: Check) -> Ad:
            ads.upload([ad], advertiser, check, claim=True)
            stored = ads.find([ad.ad_id])[ad.ad_id]
            return replace(ad, owner=stored.owner, paused=stored.paused)

        return await self._write(_Content([ad], picture, advertiser), commit)

    async def put_picture(self, ad_id: str, picture: bytes, advertiser: str | None) -> Ad:
        """Replaces the picture of an ad that exists, and nothing else."""
        await self._in_stores(partial(self._workspace.ads.get, ad_id, advertiser))
        patch = Patch(ad_id, image_sha256=await _hash_of(picture))
        return _accepted(await self._patch([patch], picture, advertiser))

    async def patch(self, patch: Patch, advertiser: str | None) -> Ad:
        self._declarations().check("ad", patch.features)
        return _accepted(await self._patch([patch], None, advertiser))

    async def patch_many(
        self, patches: Sequence[Patch | SightrankError], advertiser: str | None
    ) -> list[Patched | SightrankError]:
        """Applies the valid patches in one transaction. Gives each one's result, or its refusal."""
        async with self._bulk_turns[advertiser]:
            checked = await self._in_turn(advertiser, partial(_checked, self._declarations(), patches))
            valid = [each for each in checked if isinstance(each, Patch)]
            results = iter(await self._patch(valid, None, advertiser) if valid else ())
        return [next(results) if isinstance(each, Patch) else each for each in checked]

    def _declarations(self) -> Declarations:
        config = self._feed.config
        if not config.cards and not config.newest_codebook:
            raise Conflict("there is no model or codebook yet; run `sightrank train`")
        return config.declarations

    async def _patch(
        self, patches: list[Patch], picture: bytes | None, advertiser: str | None
    ) -> list[Patched | SightrankError]:
        """What a patch leaves alone needs no encoding, since a promotion backfills the stored ads."""
        ads = [Ad(patch.ad_id, patch.features, patch.image_sha256) for patch in patches]
        commit = partial(self._workspace.ads.patch, patches, advertiser)
        return await self._write(_Content(ads, picture, advertiser), commit)

    async def _write(self, content: _Content, commit: Callable[[Check], T]) -> T:
        """Encodes and then commits. If a promotion begins meanwhile, it encodes again for the new model."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._try_write(content, commit)
            except ModelsChanged:
                await self._in_stores(self._feed.sync)
        return await self._try_write(content, commit)

    async def _try_write(self, content: _Content, commit: Callable[[Check], T]) -> T:
        config, (_, picture, advertiser) = self._feed.config, content
        for encoder, missing in (await self._in_stores(partial(self._missing, content, config))).items():
            # In steps, so that other uploads get their turns and a call that is cut off keeps its work.
            for some in batched(missing.items(), _ENCODE_STEP):
                encodings = await self._in_turn(advertiser, partial(self._encode, encoder, dict(some)))
                await self._in_stores(partial(self._workspace.encodings.put, encoder, encodings))
        if picture is not None and shown_codebook(config) is None:
            await self._in_turn(advertiser, partial(pictures.prepare, picture, 32))
        return await self._in_stores(partial(self._store, content, commit, config.deployment.models))

    async def _in_turn(self, advertiser: str | None, job: Callable[[], T]) -> T:
        """Runs a job on the encoding threads, of which one advertiser's slow pictures can hold only half."""
        async with self._turns[advertiser]:
            return await self._encoding.run(job, _ENCODE_SECONDS)

    def _missing(self, content: _Content, config: ServingConfig) -> Contents:
        """What the deployed models need encoded, and no store has."""
        wanted: Contents = defaultdict(dict)
        for schema, encoders in _encoder_versions(config):
            needed = contents(lambda _: content.picture or b"", schema, encoders, content.ads)
            for encoder, loaders in needed.items():
                wanted[encoder] |= loaders
        encodings = self._workspace.encodings
        for encoder, loaders in wanted.items():
            cached = encodings.cached(encoder, [*loaders]) if loaders else {}
            stored = encodings.find(encoder, rest) if (rest := loaders.keys() - cached.keys()) else {}
            # Each store gets what the other had: the database may have been restored to an earlier time.
            encodings.put(encoder, found := cached | stored)
            wanted[encoder] = {sha256: load for sha256, load in loaders.items() if sha256 not in found}
            for source, each in (("redis", cached), ("database", stored), ("encoder", wanted[encoder])):
                self._lookups(source).inc(len(each))
        return wanted

    def _encode(self, encoder: str, loaders: dict[str, Callable[[], bytes | str]]) -> dict[str, Encoding]:
        return {sha256: self.encoders.get(encoder).encode(load()) for sha256, load in loaders.items()}

    def _store(self, content: _Content, commit: Callable[[Check], T], models: Collection[str]) -> T:
        creatives, picture = self._workspace.creatives, content.picture

        def keep_picture() -> None:
            if picture is not None and not creatives.has(str(content.ads[0].image_sha256)):
                creatives.put(picture)

        def check(connection: sa.Connection) -> None:
            unless_models_changed(models)(connection)
            keep_picture()  # again under the lock, since `prune` may have taken an unused copy meanwhile

        keep_picture()
        result = commit(check)
        self._feed.sync()
        return result


async def _hash_of(picture: bytes | None) -> str | None:
    return None if picture is None else await asyncio.to_thread(content_hash, picture)


def _checked(
    declarations: Declarations, patches: Sequence[Patch | SightrankError]
) -> list[Patch | SightrankError]:
    """The patches, each replaced by its refusal if its features are wrong."""
    checked = list(patches)
    for place, patch in enumerate(patches):
        try:
            if isinstance(patch, Patch) and patch.features:
                declarations.check("ad", patch.features)
        except SightrankError as error:
            checked[place] = error
    return checked


def _accepted(results: list[Patched | SightrankError]) -> Ad:
    """The ad after a single patch, whose refusal is raised."""
    if isinstance(result := results[0], SightrankError):
        raise result
    return result.after
