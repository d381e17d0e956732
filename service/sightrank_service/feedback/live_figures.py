"""The whole deployment's live figures, which every worker reads from the database for its metrics."""

import time
from functools import partial

from sightrank.storage.workspace import Workspace
from sightrank_service.runtime.change_feed import ChangeFeed, Changes
from sightrank_service.runtime.metrics import Reading, ServiceMetrics

_READ_SECONDS = 1


class LiveFigures:
    def __init__(self, workspace: Workspace, feed: ChangeFeed) -> None:
        self._workspace = workspace
        self._read()
        feed.subscribers.append(self._read_if_due)

    def _read_if_due(self, _: Changes) -> None:
        if time.monotonic() > self._read_at + _READ_SECONDS:
            self._read()

    def _read(self) -> None:
        workspace = self._workspace
        with workspace.database.connect() as connection:
            self._totals, models = workspace.joins.totals(connection), workspace.evidence.models(connection)
        self._shifts: Reading = {
            (e.model,): e.shift for e in workspace.evidence.entries() if e.click_weight and e.model in models
        }
        self._outcomes = workspace.outcomes.totals(latest_hours=24)
        self._lag_seconds = max(time.time() - workspace.inbox.joined_until(), 0)
        self._read_at = time.monotonic()

    def add_gauges(self, metrics: ServiceMetrics) -> None:
        def outcomes(field: str) -> Reading:
            return {(o.model, "new" if o.new_ad else "old"): getattr(o, field) for o in self._outcomes}

        def lost() -> Reading:
            return {("unrecorded",): self._totals.unrecorded, ("dropped",): self._totals.dropped}

        gauge = metrics.gauge
        gauge(
            "joiner_lag_seconds", "How long the oldest unjoined event has waited", lambda: self._lag_seconds
        )
        gauge("joined_impressions", "Impressions that have become rows", lambda: self._totals.joined)
        gauge("lost_impressions", "Impressions that no log will have", lost, "reason")
        gauge("click_shift", "The latest clicks of all ads, over the expected", lambda: self._shifts, "model")
        for name, field, what in (
            ("impressions", "impressions", "Impressions"),
            ("observed_clicks", "clicks", "Clicks"),
            ("predicted_clicks", "predicted", "The sum of served pCTRs"),
        ):
            gauge(f"live_{name}", f"{what} in the latest 24 hours", partial(outcomes, field), "model", "ads")
