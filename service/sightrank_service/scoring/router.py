"""Chooses the model for each request. It loads a promoted model beside the running one, then switches."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import structlog

from sightrank.errors import Conflict, Unavailable
from sightrank.hashing import key_of
from sightrank.storage.ads import Ad
from sightrank.storage.bundles import DamagedBundle
from sightrank.storage.workspace import Workspace
from sightrank_service.runtime.change_feed import ChangeFeed, Changes
from sightrank_service.runtime.pacing import Pacer, Throttle
from sightrank_service.scoring.scorer import Scorer

NO_LIVE_MODEL = "no model is live yet; run `sightrank train`"

log = structlog.get_logger()


@dataclass(frozen=True)
class ServingModels:
    live: Scorer | None = None
    canary: Scorer | None = None
    share: float = 0.0
    canary_since: float = 0.0

    @property
    def scorers(self) -> list[Scorer]:
        return [scorer for scorer in (self.live, self.canary) if scorer]


class ModelRouter:
    def __init__(self, workspace: Workspace, feed: ChangeFeed, pacer: Pacer) -> None:
        self._workspace, self._feed, self._pacer = workspace, feed, pacer
        self._restores, self._correcting = 0, Throttle(share=0.005, longest_rest_seconds=2)
        self._fetched: set[str] = set()
        self.serving = ServingModels()
        self.failures: dict[str, str] = {}
        """Why each deployed model is not serving."""
        feed.subscribers.append(self._apply)

    def _apply(self, changes: Changes) -> None:
        for scorer in self.serving.scorers:
            if changes.topics and changes.topics & {"ads", "setup"}:  # a promotion brings its file's ads
                scorer.catch_up(changes.until, self._pause_the_feed, self._pacer.step)
            scorer.catalogue_version = changes.until
        self._correcting.run(lambda: self._correct(self.serving.scorers))

    def _correct(self, scorers: list[Scorer]) -> None:
        for scorer in scorers if self._workspace.settings.live_correction else ():
            scorer.corrections.follow()

    def _pause_the_feed(self) -> None:
        """Pauses while the feed's lock is held, without a long catch-up looking like a hung database."""
        self._feed.alive_at = time.monotonic()
        self._pacer.pause()

    def choose(self, user_id: str | None) -> Scorer:
        """The live model or the canary. A user stays with one of them for as long as the canary runs."""
        serving = self.serving
        if serving.live is None:
            if self._feed.config.deployment.live is None:
                raise Conflict(NO_LIVE_MODEL)
            raise Unavailable("the live model is not loaded yet")
        if serving.canary is None:
            return serving.live
        draw = key_of(f"{serving.canary.model.id}:{user_id}") / 2**64 % 1 if user_id else random.random()
        return serving.canary if draw < serving.share else serving.live

    def corrections_of(self, ads: Sequence[Ad]) -> list[float]:
        """The factors that the live model's pCTRs for these ads are now multiplied by."""
        factors = None
        if live := self.serving.live:
            with live.ad_tables.lock:
                factors = live.corrections.factors(live.ad_tables.index.find([ad.ad_id for ad in ads]))
        return [1.0] * len(ads) if factors is None else factors.tolist()

    def update(self) -> None:
        """Loads the deployed models. If the live one does not load, the one before it keeps serving."""
        wanted, restores = self._feed.config.deployment, self._feed.restores
        self.failures = {m: why for m, why in self.failures.items() if m in (wanted.live, wanted.canary)}
        current = {
            s.model.id: s for s in self.serving.scorers if restores == self._restores and not s.is_bloated
        }
        live = self._load(wanted.live, current)
        if wanted.live and not live:
            fallback = self.serving.live.model.id if self.serving.live else wanted.previous
            live = self._load(fallback, current)
            if not live and self.serving.live:
                return
        canary = self._load(wanted.canary, current)
        serving = ServingModels(live, canary, wanted.canary_share, wanted.canary_since)
        if serving == self.serving:
            return
        with self._feed.lock:
            for scorer in serving.scorers:
                scorer.catch_up(self._feed.head.change, self._pause_the_feed, self._pacer.step)
            self._correct(serving.scorers)
            self.serving, self._restores = serving, restores
        log.info("serving", model=live and live.model.id, canary=serving.canary and serving.canary.model.id)
        for retired in self._fetched - {*wanted.models, *(scorer.model.id for scorer in serving.scorers)}:
            self._workspace.files.evict(f"bundles/{retired}")
            self._fetched.remove(retired)

    def _load(self, model_id: str | None, current: dict[str, Scorer]) -> Scorer | None:
        if model_id is None or model_id in current:
            return current.get(model_id or "")
        self._fetched.add(model_id)
        try:
            scorer = Scorer(self._workspace, model_id, self._pacer.pause)
            for _ in range(2):  # the second pass takes what changed during the first
                scorer.catch_up(self._feed.head.change, self._pacer.pause, self._pacer.step)
        except Exception as error:
            reason = error.reason if isinstance(error, DamagedBundle) else "error"
            if self.failures.get(model_id) != reason:
                log.error("a model did not load", model=model_id, reason=str(error))
            self.failures = self.failures | {model_id: reason}
            return None
        self.failures = {model: why for model, why in self.failures.items() if model != model_id}
        return scorer
