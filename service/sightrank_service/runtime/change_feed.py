"""Follows the database's change counter, so that requests can be answered from memory alone."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event, RLock
from typing import NamedTuple

import structlog

from sightrank.registry.declarations import Declarations
from sightrank.registry.model_card import ModelCard, model_cards
from sightrank.storage.database import Head, Topic
from sightrank.storage.deployments import Deployment
from sightrank.storage.keys import Key
from sightrank.storage.workspace import Workspace

_POLL_SECONDS = 0.25
_REST_SECONDS = 0.01
_HUNG_AFTER_SECONDS = 1.5

log = structlog.get_logger()


@dataclass(frozen=True)
class ServingConfig:
    """All that a worker keeps of the database but ads and profiles. It is replaced whole, never changed."""

    keys: dict[str, Key]
    deployment: Deployment
    cards: dict[str, ModelCard]
    declarations: Declarations
    newest_codebook: str | None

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
            Declarations(list(cards.values()), deployment.live, model_cards(workspace, kind="retired")),
            next(iter(workspace.bundles.ids("codebook")), None),
        )


class Changes(NamedTuple):
    """The changes in `(after, until]`. `topics` is None if a restored backup has replaced the history."""

    after: int
    until: int
    topics: set[Topic] | None


class ChangeFeed:
    """`subscribers` are called under `lock` with each run of changes, before `head` moves past it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.subscribers: list[Callable[[Changes], None]] = []
        self.lock, self.wake, self.config_changed = RLock(), Event(), Event()
        self.restores = 0
        self.head: Head = workspace.database.since(None)[0]
        self.config = ServingConfig.read(workspace, {})
        self.synced_at = self.alive_at = time.monotonic()
        """Every change before `synced_at` has been applied. A slow subscriber should move `alive_at` on."""
        self._failing = False

    def database_answers(self) -> bool:
        return not self._failing and time.monotonic() - self.alive_at < _HUNG_AFTER_SECONDS

    def follow(self, stop: Event) -> None:
        while not stop.wait(_REST_SECONDS):
            self.wake.wait(_POLL_SECONDS)
            self.wake.clear()
            self.sync()

    def sync(self) -> None:
        """Applies every committed change. If that fails, the worker serves what it has in memory."""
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
        self.alive_at = time.monotonic()
        if config_changed := topics is None or "setup" in topics:
            self.config = ServingConfig.read(self._workspace, self.config.cards)
        for subscriber in self.subscribers:
            subscriber(Changes(self.head.change, head.change, topics))
        if self._failing:
            log.info("following the database again")
        self.head, self.synced_at, self._failing = head, started, False
        if topics is None:
            log.warning("the database's history has changed, as after a restore; reloading the catalogue")
            self.restores += 1  # only now, or a reload could start from a head that no longer exists
        if config_changed:
            self.config_changed.set()
