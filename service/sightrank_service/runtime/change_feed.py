"""Follows the database's change counter, so that requests are answered from memory alone."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event, RLock

import structlog

from sightrank.registry.declarations import Declarations
from sightrank.registry.model_card import ModelCard, model_cards
from sightrank.storage.database import Head
from sightrank.storage.deployments import Deployment
from sightrank.storage.keys import Key
from sightrank.storage.outcomes import Outcome
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.profiles import Profiles
from sightrank_service.runtime.pacing import Pacer
from sightrank_service.scoring.scorer import Scorer

_POLL_SECONDS = 0.25
_REST_SECONDS = 0.01
_HUNG_AFTER_SECONDS = 1.5

log = structlog.get_logger()


@dataclass(frozen=True)
class ServingConfig:
    """Everything but ads and profiles. It is replaced whole, never changed."""

    keys: dict[str, Key]
    deployment: Deployment
    cards: dict[str, ModelCard]
    declarations: Declarations
    newest_codebook: str | None
    outcomes: list[Outcome]

    @classmethod
    def read(cls, workspace: Workspace, known: dict[str, ModelCard]) -> "ServingConfig":
        deployment = workspace.deployments.current()
        ids = workspace.bundles.ids("model")
        cards = {card.id: card for card in model_cards(workspace, [i for i in ids if i not in known])}
        cards |= {model_id: known[model_id] for model_id in ids if model_id in known}
        return cls(
            workspace.keys.by_hash(),
            deployment,
            cards,
            Declarations(list(cards.values()), deployment.live),
            next(iter(workspace.bundles.ids("codebook")), None),
            workspace.outcomes.totals(latest_hours=24),
        )


class ChangeFeed:
    def __init__(
        self, workspace: Workspace, profiles: Profiles, pacer: Pacer, on_config: Callable[[], None]
    ) -> None:
        self._workspace = workspace
        self._profiles = profiles
        self._pacer = pacer
        self._on_config = on_config
        self.lock = RLock()
        self.wake = Event()
        self.scorers: list[Scorer] = []
        self.restores = 0
        self.head: Head = workspace.database.since(None)[0]
        self.config = ServingConfig.read(workspace, {})
        profiles.reset()
        self._synced = self._answered = time.monotonic()
        self._failing = False

    @property
    def lag_seconds(self) -> float:
        """How old a change can be that this process has not seen."""
        return time.monotonic() - self._synced

    def synced_since(self, moment: float) -> bool:
        return self._synced >= moment

    @property
    def database_answers(self) -> bool:
        return not self._failing and time.monotonic() - self._answered < _HUNG_AFTER_SECONDS

    def follow(self, stop: Event) -> None:
        while not stop.wait(_REST_SECONDS):
            self.wake.wait(_POLL_SECONDS)
            self.wake.clear()
            self.sync()

    def sync(self) -> None:
        """Applies every committed change. A failure leaves what is in memory serving, and is tried again."""
        with self.lock:
            try:
                self._sync()
            except Exception as error:
                if not self._failing:
                    log.error("cannot follow the database; serving from memory", reason=str(error))
                self._failing = True

    def _sync(self) -> None:
        started = time.monotonic()
        head, topics = self._workspace.database.since(self.head)
        self._answered = time.monotonic()
        if topics is None or "setup" in topics:
            self.config = ServingConfig.read(self._workspace, self.config.cards)
        if topics is None:
            log.warning("the database's history has changed, as after a restore; reloading the catalogue")
            self._profiles.reset()
        elif "users" in topics:
            self._profiles.notice(after=self.head.change)
        for scorer in self.scorers:
            if topics and "ads" in topics:
                scorer.catch_up(head.change, self.pause, self._pacer.step)
            scorer.change = head.change
        if self._failing:
            log.info("following the database again")
        self.head, self._synced, self._failing = head, started, False
        if topics is None:
            self.restores += 1  # after the head, or a reload could start from one that is gone
        if topics is None or "setup" in topics:
            self._on_config()

    def pause(self) -> None:
        """Between steps of work under `lock`, so that a long catch-up is not taken for a hung database."""
        self._answered = time.monotonic()
        self._pacer.pause()
