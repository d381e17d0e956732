"""Starts one worker's parts, and the threads that keep them current."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from threading import Event, Thread
from typing import TypeVar

import structlog

from sightrank import api
from sightrank.storage.workspace import Workspace
from sightrank_service.ads.records import Records
from sightrank_service.ads.uploads import Uploads
from sightrank_service.feedback.events import store_events
from sightrank_service.feedback.live_figures import LiveFigures
from sightrank_service.runtime.change_feed import ChangeFeed
from sightrank_service.runtime.metrics import Reading, ServiceMetrics
from sightrank_service.runtime.thread_pool import ThreadPool
from sightrank_service.scoring.engine import Engine
from sightrank_service.scoring.explainer import Explainer
from sightrank_service.scoring.stored_corrections import StoredCorrections

T = TypeVar("T")

_RETRY_LOAD_SECONDS = 5

log = structlog.get_logger()


class Service:
    """Building one loads the live model. `start` then keeps it current, and `engine` scores, without HTTP."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.settings = workspace, workspace.settings
        self.scores, self.takes_uploads = self.settings.role != "upload", self.settings.role != "score"
        self.draining = self._encoders_failing = False
        self.metrics, self.feed = ServiceMetrics(), ChangeFeed(workspace)
        self.engine = Engine(workspace, self.feed, self.metrics)
        self.uploads = Uploads(workspace, self.feed, self.metrics)
        self.explainer = Explainer(workspace, self.feed, self.engine)
        corrections_of = (
            self.engine.router.corrections_of if self.scores else StoredCorrections(workspace, self.feed).of
        )
        self.records = Records(workspace, self.feed, corrections_of)
        self._stores = ThreadPool("the store", 8, 256, self.feed.database_answers)
        self._stop = Event()
        self._writers = [
            Thread(target=each.run, args=[self._stop], daemon=True)
            for each in (self.engine.recorder, self.engine.arms)
        ]
        self._add_gauges()
        LiveFigures(workspace, self.feed).add_gauges(self.metrics)

        if self.takes_uploads and self.settings.device == "cuda":
            self.uploads.encoders.update(self.feed.config)  # raises, where `_load` would only log
        self._load()
        self.feed.sync()

    def start(self) -> None:
        for writer in self._writers:
            writer.start()
        listen = partial(self.workspace.cache.listen, self.feed.wake.set)
        for work in (self.feed.follow, listen, self._keep_loading, self._keep_sharing_gauges):
            Thread(target=work, args=[self._stop], daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        for writer in self._writers:
            writer.join(timeout=5)

    @property
    def ready(self) -> bool:
        if self.draining:
            return False
        if self.scores:
            return self.engine.router.serving.live is not None
        config = self.feed.config
        return bool(config.cards or config.newest_codebook) and not self._encoders_failing

    async def in_stores(self, job: Callable[[], T]) -> T:
        """Runs work that waits on the database or the files."""
        return await self._stores.run(job, self.settings.write_timeout_seconds)

    async def change(self, write: Callable[[], None]) -> None:
        """Makes a change, which shows in this process by the time it is acknowledged."""

        def write_and_sync() -> None:
            write()
            self.feed.sync()

        await self.in_stores(write_and_sync)

    async def add_events(self, events: Sequence[api.Event]) -> None:
        histories = self.feed.config.declarations.histories if self.engine.profiles.in_use else {}

        def store() -> int:
            if (intake := store_events(self.workspace, events, histories)).changed_profiles:
                self.feed.sync()
            return intake.times_replaced

        self.metrics.times_replaced.inc(await self.in_stores(store))
        for kind in ("click", "impression"):
            self.metrics.events(kind).inc(sum(event.type == kind for event in events))

    def _load(self) -> None:
        if self.scores:
            self.engine.router.update()
        if self.takes_uploads:
            before = self.uploads.encoders.device
            try:
                self.uploads.encoders.update(self.feed.config)
                self._encoders_failing = False
            except Exception as error:
                if not self._encoders_failing:
                    log.error("an encoder did not load", reason=str(error))
                self._encoders_failing = True
            if self.uploads.encoders.device not in (None, before):
                log.info("encoders loaded", device=self.uploads.encoders.device)

    def _keep_loading(self, stop: Event) -> None:
        while not stop.is_set():
            self.feed.config_changed.wait(_RETRY_LOAD_SECONDS)
            self.feed.config_changed.clear()
            try:
                self._load()
            except Exception as error:
                log.error("the models could not be updated", reason=str(error))

    def _keep_sharing_gauges(self, stop: Event) -> None:
        """Another worker may answer the scrape, so this one's gauges cannot wait for it."""
        while self.metrics.shared_folder and not stop.wait(0.5):
            self.metrics.refresh()

    def _add_gauges(self) -> None:
        feed, router, encoders = self.feed, self.engine.router, self.uploads.encoders
        gauge = self.metrics.gauge

        def models() -> Reading:
            roles = {"live": router.serving.live, "canary": router.serving.canary}
            return {(scorer.model.id, role): 1 for role, scorer in roles.items() if scorer}

        def ages() -> Reading:
            return {(s.model.id,): time.time() - s.model.card.created for s in router.serving.scorers}

        def failures() -> Reading:
            return dict.fromkeys(router.failures.items(), 1)

        def devices() -> Reading:
            return {(encoders.device,): 1} if encoders.device else {}

        gauge("ready_workers", "Workers that are ready", lambda: self.ready, summed=True)
        gauge("model_workers", "Workers serving each model", models, "model", "role", summed=True)
        gauge("model_age_seconds", "Time since a serving model was trained", ages, "model")
        gauge("model_load_failed", "Deployed models that are not serving", failures, "model", "reason")
        gauge(
            "catalogue_ads",
            "Ads that can be scored",
            lambda: len(s.ad_tables) if (s := router.serving.live) else 0,
        )
        gauge("catalogue_lag_seconds", "Time since the last sync", lambda: time.monotonic() - feed.synced_at)
        gauge("database_down", "1 if the database is not answering", lambda: not feed.database_answers())
        gauge("redis_down", "1 if Redis is set and failing", lambda: self.workspace.cache.failing)
        gauge("encoder_queue", "Pictures and texts waiting for an encoder", encoders.waiting, summed=True)
        gauge("encoder_workers", "Workers whose encoders run on each device", devices, "device", summed=True)
