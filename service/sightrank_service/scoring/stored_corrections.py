"""Works out some ads' live corrections from the database, for a process that loads no model."""

from collections.abc import Sequence
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.features.ads import trained_row
from sightrank.features.vocabulary import Vocabulary
from sightrank.registry.ad_priors import AdPriors
from sightrank.registry.model_card import model_card
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.correction.cohorts import Cohort, picture_number
from sightrank_service.runtime.change_feed import ChangeFeed
from sightrank_service.scoring.corrections import factors_of
from sightrank_service.scoring.index import hashes_of


class _SortedCohort(NamedTuple):
    """`figures` [2, A] are the clicks and expected clicks of the creatives with these sorted hashes."""

    hashes: Array
    figures: Array

    @classmethod
    def of(cls, cohort: Cohort) -> "_SortedCohort":
        order = (hashes := hashes_of(cohort.ad_ids.tolist()) ^ cohort.pictures).argsort()
        return cls(hashes[order], np.array([cohort.clicks[order], cohort.expected[order]]))

    def figures_of(self, hashes: Array) -> Array:
        if not len(self.hashes):
            return np.zeros((2, len(hashes)))
        places = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        figures: Array = self.figures[:, places] * (self.hashes[places] == hashes)
        return figures


class StoredCorrections:
    """Reads each cohort once, when it is first needed, and holds nothing until it is asked."""

    def __init__(self, workspace: Workspace, feed: ChangeFeed) -> None:
        self._workspace, self._feed, self._lock = workspace, feed, Lock()
        self._cohorts: dict[str, _SortedCohort] = {}
        self._priors = lru_cache(1)(self._read_priors)

    def of(self, ads: Sequence[Ad]) -> list[float]:
        """The factors that scorers now put on the live model's pCTRs for these ads."""
        live = self._feed.config.deployment.live
        if live is None or not self._workspace.settings.live_correction:
            return [1.0] * len(ads)
        pictures = np.array([picture_number(ad.image_sha256) for ad in ads], np.int64)
        with self._lock:
            sums = self._sums(live, hashes_of([ad.ad_id for ad in ads]) ^ pictures)
            ids, priors = self._priors(live)
        strengths = priors.strengths(np.array([trained_row(ad, ids) for ad in ads]))
        factors: list[float] = factors_of(sums, strengths).tolist()
        return factors

    def _sums(self, model_id: str, hashes: Array) -> Array:
        """[2, A]: the weighted clicks and expected clicks."""
        evidence = self._workspace.evidence
        entries = {e.id: e for e in evidence.entries() if e.model == model_id and e.click_weight}
        self._cohorts = {key: cohort for key, cohort in self._cohorts.items() if key in entries}
        for key, content in evidence.contents(entries.keys() - self._cohorts.keys()).items():
            self._cohorts[key] = _SortedCohort.of(Cohort.decoded(content))
        if len(self._cohorts) < len(entries):
            return self._sums(model_id, hashes)  # a joiner merged some meanwhile
        sums = np.zeros((2, len(hashes)))
        for key, entry in entries.items():
            sums += self._cohorts[key].figures_of(hashes) * [[entry.click_weight], [entry.expected_weight]]
        return sums

    def _read_priors(self, model_id: str) -> tuple[Vocabulary, AdPriors]:
        card, bundle = model_card(self._workspace, model_id), self._workspace.bundles.open(model_id)
        column = card.schema.data.ad_id
        return card.vocabularies(bundle, column)[column], card.ad_priors(bundle)
