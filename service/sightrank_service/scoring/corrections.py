"""One model's live corrections: each ad's evidence, added up from the cohorts that the joiners keep."""

from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.storage.evidence import CohortEntry, Evidence
from sightrank_service.feedback.correction.cohorts import Cohort
from sightrank_service.scoring.ad_tables import AdTables

MAX_FACTOR = 8


def factors_of(sums: Array, strengths: Array) -> Array:
    """The posterior's means, from [2, A] clicks and expected clicks."""
    clicks, expected = sums.clip(0) + strengths
    factors: Array = (clicks / expected).clip(1 / MAX_FACTOR, MAX_FACTOR)
    return factors


class _Added(NamedTuple):
    """A cohort as it stands in the sums. `figures` [2, A] and `weights` [2, 1] are clicks and expected."""

    rows: Array
    figures: Array
    weights: Array
    replacements: int
    """How many creatives had been replaced when it was read."""


class Corrections:
    """Its arrays follow the ad tables' rows. Their last entry stands for any ad that came later."""

    def __init__(self, evidence: Evidence, model_id: str, tables: AdTables) -> None:
        self._evidence, self._model_id, self._tables = evidence, model_id, tables
        self._added: dict[str, _Added] = {}
        self._sums, self._factors = np.zeros((2, 1)), np.ones(1, np.float32)
        self._replacements, self._replaced_at = 0, np.zeros(1, np.int64)

    def factors(self, rows: Array) -> Array | None:
        """What to multiply these ads' pCTRs by, or None while there is no evidence."""
        return self._factors.take(rows, mode="clip") if self._added else None

    def spreads(self, rows: Array) -> Array:
        """The standard deviations of these ads' rates, as shares of the rates."""
        clicks = self._sums[0].take(rows, mode="clip").clip(0)
        spreads: Array = (self._tables.tables["ad_strengths"].take(rows) + clicks) ** -0.5
        return spreads

    def restart(self, rows: Array) -> None:
        """Drops the evidence of ads whose creative has been replaced."""
        if len(rows := rows[rows < len(self._factors) - 1]):
            self._replacements += 1
            self._sums[:, rows], self._factors[rows], self._replaced_at[rows] = 0, 1, self._replacements

    def follow(self) -> None:
        """Applies what has changed since the last call. Its work is in proportion to that."""
        entries = {entry.id: entry for entry in self._evidence.entries() if entry.model == self._model_id}
        weighed = {key: entry for key, entry in entries.items() if entry.click_weight}
        contents = self._evidence.contents(new := weighed.keys() - self._added.keys())
        if len(contents) < len(new):
            self.follow()  # a joiner merged some meanwhile
            return
        self._make_room()
        added = self._added | {
            key: self._placed(Cohort.decoded(content)) for key, content in contents.items()
        }
        touched = np.zeros(len(self._factors), bool)
        for key, cohort in added.items():
            added[key] = self._reweighed(cohort, weighed.get(key), touched)
        rows = np.flatnonzero(touched)
        self._factors[rows] = factors_of(self._sums[:, rows], self._tables.tables["ad_strengths"].take(rows))
        self._added = {key: added[key] for key in weighed}

    def _make_room(self) -> None:
        if len(self._factors) <= (rows := self._tables.index.size):
            more = rows + rows // 8 + 1 - len(self._factors)
            self._sums, self._replaced_at = (
                np.pad(self._sums, ((0, 0), (0, more))),
                np.pad(self._replaced_at, (0, more)),
            )
            self._factors = np.pad(self._factors, (0, more), constant_values=1)

    def _placed(self, cohort: Cohort) -> _Added:
        """Keeps what is about the ads in the catalogue, with the pictures that they have now."""
        rows = self._tables.index.find(cohort.ad_ids.tolist())
        kept = (rows > 0) & (self._tables.tables["ad_pictures"].take(rows) == cohort.pictures)
        figures = np.array([cohort.clicks[kept], cohort.expected[kept]])
        return _Added(rows[kept].astype(np.int32), figures, np.zeros((2, 1)), self._replacements)

    def _reweighed(self, cohort: _Added, entry: CohortEntry | None, touched: Array) -> _Added:
        weights = np.array([[entry.click_weight], [entry.expected_weight]]) if entry else np.zeros((2, 1))
        if (weights == cohort.weights).all():
            return cohort
        if cohort.replacements < self._replacements:
            kept = self._replaced_at.take(cohort.rows) <= cohort.replacements
            cohort = _Added(cohort.rows[kept], cohort.figures[:, kept], cohort.weights, self._replacements)
        for sums, change in zip(self._sums, cohort.figures * (weights - cohort.weights), strict=True):
            np.add.at(sums, cohort.rows, change)
        touched[cohort.rows] = True
        return cohort._replace(weights=weights)
