"""The scorers in service: loads promoted models beside the running ones, then switches at once."""

import random
import zlib
from dataclasses import dataclass

import structlog

from sightrank.errors import Conflict, Unavailable
from sightrank.storage.bundles import DamagedBundle
from sightrank.workspace import Workspace
from sightrank_service.follower import Follower
from sightrank_service.pacing import Pacer
from sightrank_service.scoring.scorer import Scorer

log = structlog.get_logger()


@dataclass(frozen=True)
class Lineup:
    live: Scorer | None = None
    canary: Scorer | None = None
    share: float = 0.0

    @property
    def scorers(self) -> list[Scorer]:
        return [scorer for scorer in (self.live, self.canary) if scorer]


class Fleet:
    def __init__(self, workspace: Workspace, follower: Follower, pacer: Pacer) -> None:
        self._workspace = workspace
        self._follower = follower
        self._pacer = pacer
        self._restores = 0
        self._fetched: set[str] = set()
        self.lineup = Lineup()
        self.failures: dict[str, str] = {}
        """Why each wanted model is not serving."""

    def choose(self, user_id: str | None) -> Scorer:
        """A user stays with one model for as long as a canary runs."""
        lineup = self.lineup
        if lineup.live is None:
            if self._follower.setup.deployment.live is None:
                raise Conflict("no model is live yet; run `sightrank train`")
            raise Unavailable("the live model is not loaded yet")
        if lineup.canary is None:
            return lineup.live
        draw = (
            zlib.crc32(f"{lineup.canary.model.id}:{user_id}".encode()) / 2**32 if user_id else random.random()
        )
        return lineup.canary if draw < lineup.share else lineup.live

    def update(self) -> None:
        """A model that will not load leaves the one before it serving."""
        wanted, restores = self._follower.setup.deployment, self._follower.restores
        self.failures = {
            model: why for model, why in self.failures.items() if model in (wanted.live, wanted.canary)
        }
        current = {s.model.id: s for s in self.lineup.scorers if restores == self._restores}
        live = self._get(wanted.live, current)
        if wanted.live and not live:
            fallback = self.lineup.live.model.id if self.lineup.live else wanted.previous
            live = self._get(fallback, current)
            if not live and self.lineup.live:
                return
        lineup = Lineup(live, self._get(wanted.canary, current), wanted.canary_share)
        if lineup == self.lineup:
            return
        with self._follower.lock:
            for scorer in lineup.scorers:
                scorer.catch_up(self._follower.head.change, self._follower.pause, self._pacer.step)
            self._follower.scorers, self.lineup, self._restores = lineup.scorers, lineup, restores
        log.info("serving", model=live and live.model.id, canary=lineup.canary and lineup.canary.model.id)
        for retired in self._fetched - {*wanted.models, *(scorer.model.id for scorer in lineup.scorers)}:
            self._workspace.files.evict(f"bundles/{retired}")
            self._fetched.remove(retired)

    def _get(self, model_id: str | None, current: dict[str, Scorer]) -> Scorer | None:
        if model_id is None or model_id in current:
            return current.get(model_id or "")
        self._fetched.add(model_id)
        try:
            scorer = Scorer(self._workspace, model_id, self._pacer.pause)
            for _ in range(2):  # the second pass takes what changed during the first
                scorer.catch_up(self._follower.head.change, self._pacer.pause, self._pacer.step)
        except Exception as error:
            reason = error.reason if isinstance(error, DamagedBundle) else "error"
            if self.failures.get(model_id) != reason:
                log.error("a model did not load", model=model_id, reason=str(error))
            self.failures = self.failures | {model_id: reason}
            return None
        self.failures = {model: why for model, why in self.failures.items() if model != model_id}
        return scorer
