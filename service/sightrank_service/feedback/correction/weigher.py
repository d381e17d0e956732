"""Keeps each model's cohorts few, and their weights current. Scorers only add them up."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.clock import DAY
from sightrank.storage.evidence import CohortEntry
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.correction.cohorts import BIN_GROWTH, Cohort, fading
from sightrank_service.feedback.correction.delays import Delays
from sightrank_service.feedback.correction.shifts import common_shifts

_BUSIEST_ADS = 128
_TOLERANCE = 0.002
"""A weight that has moved by less is left, which spares every scorer the sums."""
_ALWAYS_MERGED_SECONDS = 14 * DAY


class Weights(NamedTuple):
    click_weight: Array
    expected_weight: Array
    shift: Array


def weigh(cohorts: Sequence[Cohort], now: float, window_seconds: float) -> Weights:
    """A cohort's expected clicks count as they fall due, each part times the shift of that time.

    There are `K` cohorts, which also cut time into `K` spans, and `A` ads to tell the shifts by.
    """
    times, ends = np.array([each.time for each in cohorts]), np.array([each.last for each in cohorts])
    ends[-1], delays = max(now, ends[-1]), Delays(cohorts, now, window_seconds)
    # A span that ends with a burst of clicks takes their whole bin of delays, so that both fall in one span.
    due_by_end = np.tril(delays.due(np.minimum(BIN_GROWTH * (ends[:, None] - times), ends[-1] - times)))
    falling_due = np.diff(due_by_end, axis=0, prepend=0)  # [K, K]: in each span, the share of each cohort
    clicks, expected = _of_busiest_ads(cohorts)
    shifts = np.ones(len(cohorts))
    if clicks.size:
        shifts = common_shifts(clicks, falling_due @ expected, ends, delays.usual_seconds)
    return Weights(fading(now - times), fading(now - times) * (shifts @ falling_due), shifts)


def _of_busiest_ads(cohorts: Sequence[Cohort]) -> Array:
    """[2, K, A]: the clicks and the expected clicks of the ads that are among any cohort's busiest."""
    keys = np.unique(np.concatenate([each.keys[_busiest(each.expected)] for each in cohorts]))
    figures = np.zeros((2, len(cohorts), len(keys)))
    for row, each in enumerate(cohorts):
        if len(each.keys):
            places = each.keys.searchsorted(keys).clip(max=len(each.keys) - 1)
            figures[:, row] = np.array([each.clicks[places], each.expected[places]]) * (
                each.keys[places] == keys
            )
    return figures.clip(0)


def _busiest(expected: Array) -> Array:
    return (
        expected.argpartition(max(len(expected) - _BUSIEST_ADS, 0))[-_BUSIEST_ADS:]
        if len(expected)
        else np.zeros(0, int)
    )


class Weigher:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._evidence = workspace, workspace.evidence
        self._cohorts: dict[str, Cohort] = {}
        self._due = 0.0

    def update(self) -> None:
        """A model that is no longer corrected keeps its cohorts as they are, in case it returns."""
        with self._workspace.database.connect() as connection:
            models = self._evidence.models(connection)
        entries = [entry for entry in self._evidence.entries() if entry.model in models]
        if not entries or (time.time() < self._due and all(entry.click_weight for entry in entries)):
            return
        now, cached = self._workspace.inbox.joined_until(), self._cohorts
        contents = self._evidence.contents([entry.id for entry in entries if entry.id not in cached])
        self._cohorts = {entry.id: cached[entry.id] for entry in entries if entry.id in cached}
        self._cohorts |= {cohort_id: Cohort.decoded(content) for cohort_id, content in contents.items()}
        if len(self._cohorts) < len(entries):
            return  # another joiner is merging them
        for model in models.values():
            if its := [entry for entry in entries if entry.model == model.model]:
                self._update(its, now, model.after_batch)
        # Weights move more slowly as the newest cohort ages.
        self._due = now + 1 + (now - entries[-1].last) / 50

    def _update(self, stored: list[CohortEntry], now: float, after_batch: int) -> None:
        """Merges one model's cohorts, weighs them, and stores what has changed."""
        entries, contents = [], {}
        # What a replay is to replace must stay apart from the rest.
        for _, alike in groupby(stored, lambda entry: entry.batch > after_batch):
            for run in self._runs(alike, now):
                entry = run[0]
                if len(run) > 1:
                    entry = CohortEntry.new(entry.model, entry.batch, run[-1].last)
                    self._cohorts[entry.id] = Cohort.merged([self._cohorts[each.id] for each in run])
                    contents[entry.id] = self._cohorts[entry.id].encoded()
                entries.append(entry)
        weights = weigh(
            [self._cohorts[e.id] for e in entries], now, self._workspace.settings.click_window_seconds
        )
        changed = [
            CohortEntry(*entry[:4], *new)
            for entry, new in zip(entries, np.transpose(weights).tolist(), strict=True)
            if not entry.click_weight or not np.allclose(entry[4:], new, _TOLERANCE, 1e-5)
        ]
        if not changed:
            return
        before = {entry.id for entry in stored}
        with self._workspace.joins.locked() as (connection, _):
            if before <= self._evidence.ids(connection):  # or else another joiner has just done this
                self._evidence.remove(connection, before - {entry.id for entry in entries})
                self._evidence.put(connection, changed, contents)

    def _runs(self, entries: Iterable[CohortEntry], now: float) -> Iterator[list[CohortEntry]]:
        """Groups the cohorts to merge. A span may grow with its age, so a month takes a few dozen."""
        run: list[CohortEntry] = []
        for entry in entries:
            age, first = now - entry.last, min(self._cohorts[each.id].first for each in (*run[:1], entry))
            # Merging an outage with the time around it would hide it.
            is_alike = run and (age > _ALWAYS_MERGED_SECONDS or (entry.shift == 1) == (run[0].shift == 1))
            if run and not (is_alike and entry.last - first <= age / 2):
                yield run
                run = []
            run.append(entry)
        yield run
