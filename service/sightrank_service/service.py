"""One worker's moving parts, and the threads that keep them current."""

import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from threading import Event, Thread
from typing import TypeVar

import structlog

from sightrank.errors import Conflict
from sightrank.graphs import NO_CUDA, has_cuda_driver
from sightrank.storage.workspace import Workspace
from sightrank_service.ads.uploads import Uploads
from sightrank_service.feedback.profiles import Profiles
from sightrank_service.feedback.recorder import Recorder
from sightrank_service.runtime.change_feed import ChangeFeed
from sightrank_service.runtime.instruments import Instruments
from sightrank_service.runtime.metrics import Gauge, Labels, Registry
from sightrank_service.runtime.pacing import Pacer
from sightrank_service.runtime.thread_pool import ThreadPool
from sightrank_service.scoring.router import ModelRouter

T = TypeVar("T")

_RETRY_LOAD_SECONDS = 5
_SWITCH_INTERVAL_SECONDS = 0.0002

log = structlog.get_logger()


def check_device(workspace: Workspace) -> None:
    if workspace.settings.device == "cuda" and not has_cuda_driver():
        raise Conflict(NO_CUDA)


class Service:
    """Building one loads the live model, so a worker never accepts a request that it cannot answer."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.settings = workspace.settings
        self.scores, self.takes_uploads = self.settings.role != "upload", self.settings.role != "score"
        self.draining = False
        self._stop, self._config_changed = Event(), Event()
        self._encoders_failing = False

        self.instruments = Instruments()
        self.pacer = Pacer()
        self.profiles = Profiles(workspace.users)
        self.feed = ChangeFeed(workspace, self.profiles, self.pacer, self._config_changed.set)
        self.router = ModelRouter(workspace, self.feed, self.pacer)
        self.recorder = Recorder(workspace, self.instruments.unrecorded)
        self._stores = ThreadPool("the store", 8, 256, healthy=lambda: self.feed.database_answers)
        self.profile_reads = ThreadPool("the profile", 4, 256, healthy=lambda: self.feed.database_answers)
        self.uploads = Uploads(workspace, self.feed, self.instruments.encodings)
        self.registry = Registry([*self.instruments.all(), *self._gauges()], self.settings.metrics_folder)

        if self.takes_uploads and self.settings.device == "cuda":
            self.uploads.encoders.update(self.feed.config)
        self._load()
        self.feed.sync()
        self._recording = Thread(target=self.recorder.run, args=[self._stop], name="recorder", daemon=True)

    def start(self) -> None:
        self._recording.start()
        listen = partial(self.workspace.cache.listen, self.feed.wake.set)
        for work in (self.feed.follow, listen, self._keep_loading, self._keep_sharing_metrics):
            Thread(target=work, args=[self._stop], daemon=True).start()
        # Collections that walk the loaded modules, and long turns for other threads, both show in the p99.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)

    def stop(self) -> None:
        self._stop.set()
        self._recording.join(timeout=10)
        self.registry.share()

    @property
    def ready(self) -> bool:
        if self.draining:
            return False
        config = self.feed.config
        if self.scores:
            return self.router.serving.live is not None
        return bool(config.cards or config.newest_codebook) and not self._encoders_failing

    async def in_stores(self, job: Callable[[], T]) -> T:
        """Runs work that waits on the database or the files."""
        return await self._stores.run(job, self.settings.write_timeout_seconds)

    async def change(self, write: Callable[[], None]) -> None:
        """Makes a change, which shows in this process by the time it is acknowledged."""

        def write_and_follow() -> None:
            write()
            self.feed.sync()

        await self.in_stores(write_and_follow)

    def _load(self) -> None:
        if self.scores:
            self.router.update()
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
            self._config_changed.wait(_RETRY_LOAD_SECONDS)
            self._config_changed.clear()
            try:
                self._load()
            except Exception as error:
                log.error("the models could not be updated", reason=str(error))

    def _keep_sharing_metrics(self, stop: Event) -> None:
        while self.settings.metrics_folder and not stop.wait(0.5):
            try:
                self.registry.share()
            except OSError as error:
                log.warning("metrics could not be shared between workers", reason=str(error))

    def _gauges(self) -> list[Gauge]:
        feed, router, encoders = self.feed, self.router, self.uploads.encoders

        def one(read: Callable[[], float]) -> Callable[[], dict[Labels, float]]:
            return lambda: {(): read()}

        def models() -> dict[Labels, float]:
            roles = {"live": router.serving.live, "canary": router.serving.canary}
            return {(scorer.model.id, role): 1 for role, scorer in roles.items() if scorer}

        def ages() -> dict[Labels, float]:
            return {(s.model.id,): time.time() - s.model.card.created for s in router.serving.scorers}

        def outcomes(field: str) -> Callable[[], dict[Labels, float]]:
            return lambda: {
                (o.model, "new" if o.new_ad else "old"): getattr(o, field) for o in feed.config.outcomes
            }

        by_ads, latest = ("model", "ads"), "in the latest 24 hours that `events build` has joined"
        return [
            Gauge("ready_workers", "Workers that are ready", one(lambda: self.ready), across_workers="sum"),
            Gauge("model_workers", "Workers serving each model", models, ("model", "role"), "sum"),
            Gauge("model_age_seconds", "Time since a serving model was trained", ages, ("model",)),
            Gauge(
                "model_load_failed",
                "A promoted model that is not serving, and why",
                lambda: dict.fromkeys(router.failures.items(), 1),
                ("model", "reason"),
            ),
            Gauge(
                "catalogue_ads",
                "Ads in memory",
                one(lambda: len(s.ad_tables) if (s := router.serving.live) else 0),
            ),
            Gauge(
                "catalogue_lag_seconds",
                "Time since the last look at changes",
                one(lambda: feed.lag_seconds),
            ),
            Gauge(
                "database_down",
                "1 if the database is not answering",
                one(lambda: not feed.database_answers),
            ),
            Gauge("redis_down", "1 if Redis is set and failing", one(lambda: self.workspace.cache.failing)),
            Gauge(
                "encoder_queue",
                "Pictures and texts waiting for an encoder",
                one(lambda: sum(queue.depth for queue in encoders.queues.values())),
                across_workers="sum",
            ),
            Gauge(
                "encoder_workers",
                "Workers whose encoders run on each device",
                lambda: {(encoders.device,): 1} if encoders.device else {},
                ("device",),
                "sum",
            ),
            Gauge("live_impressions", f"Impressions {latest}", outcomes("impressions"), by_ads),
            Gauge("live_observed_clicks", f"Clicks {latest}", outcomes("clicks"), by_ads),
            Gauge(
                "live_predicted_clicks", f"The sum of served pCTRs {latest}", outcomes("predicted"), by_ads
            ),
        ]
