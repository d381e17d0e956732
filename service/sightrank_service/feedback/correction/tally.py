"""Sums what impressions add to the evidence into cohorts."""

import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import sqlalchemy as sa

from sightrank.hashing import key_of
from sightrank.storage.evidence import CohortEntry
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.correction.cohorts import DELAY_EDGES, Cohort, picture_number
from sightrank_service.feedback.correction.user_cap import capped, pairs_of
from sightrank_service.feedback.gains import Gains
from sightrank_service.feedback.open_requests import Change
from sightrank_service.feedback.trained_models import TrainedModels

_SPAN_GROWTH = 1.3


class Tally:
    def __init__(self, workspace: Workspace, models: TrainedModels) -> None:
        self._workspace, self._models = workspace, models
        self._window = workspace.settings.click_window_seconds

    def commit(self, connection: sa.Connection, batch: int, changes: Sequence[Change], gains: Gains) -> None:
        """Adds a batch's cohorts. They count for nothing until they are weighed."""
        evidence, pairs = self._workspace.evidence, pairs_of(changes, self._workspace.users.salt)
        users = evidence.user_clicks(connection, pairs)
        gains, changed = capped(changes, gains, pairs, users)
        evidence.put_user_clicks(connection, changed)
        for model in evidence.models(connection):
            self.add(connection, model, batch, self.cohorts(model, changes, gains))

    def add(self, connection: sa.Connection, model_id: str, batch: int, cohorts: Iterable[Cohort]) -> None:
        entries = {CohortEntry.new(model_id, batch, cohort.last): cohort for cohort in cohorts}
        contents = {entry.id: cohort.encoded() for entry, cohort in entries.items()}
        self._workspace.evidence.put(connection, list(entries), contents)

    def cohorts(self, model_id: str, changes: Sequence[Change], gains: Gains) -> Iterator[Cohort]:
        """One model's evidence from the impressions that it has not trained on, by time of arrival."""
        until = self._models.get(model_id).until
        numbers: dict[tuple[str, str], int] = {}
        creatives = np.array([numbers.setdefault((c.ad_id, c.rated.picture), len(numbers)) for c in changes])
        columns = [
            np.array([key_of(f"{ad_id} {picture}") for ad_id, picture in numbers]),
            np.array([ad_id for ad_id, _ in numbers], object),
            np.array([picture_number(picture) for _, picture in numbers]),
        ]
        arrived = np.array([change.after.received for change in changes])
        counts = (arrived > 0) & (np.array([c.after.time(c.request.scored) for c in changes]) > until)
        ratios = [(c.rated.others or {}).get(model_id, 0) / (c.rated.model_pctr or 1) or 1 for c in changes]
        # A click counts from its own arrival, and the expected clicks from their impression's.
        shown, clicked = (
            np.flatnonzero(counts & (gains.expected != 0)),
            np.flatnonzero(counts & (gains.clicks != 0)),
        )
        click_times = np.array(
            [changes[place].after.click_received or arrived[place] for place in clicked.tolist()]
        )
        delays = (click_times - arrived[clicked]).clip(0, self._window * 0.999)
        times, items = np.append(arrived[shown], click_times), creatives[np.append(shown, clicked)]
        clicks = np.append(np.zeros(len(shown)), gains.clicks[clicked])
        expected = np.append((gains.expected * ratios)[shown], np.zeros(len(clicked)))
        bins = np.append(np.zeros(len(shown), np.int64), DELAY_EDGES.searchsorted(delays, "right") - 1)
        spans = np.log(np.maximum(time.time() - times, 2)) // np.log(_SPAN_GROWTH)
        for its in (spans == span for span in np.unique(spans)):
            moments = (
                float(times[its].min()),
                float(times[its].max()),
                float(np.average(times[its], weights=abs(expected[its]) + 1e-9)),
            )
            by_delay = np.bincount(bins[its], clicks[its].clip(0), len(DELAY_EDGES))
            yield Cohort.summed(
                moments, by_delay, *(c[items[its]] for c in columns), clicks[its], expected[its]
            )
