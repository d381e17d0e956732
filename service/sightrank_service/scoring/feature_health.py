"""Counts the missing and unseen values in a sample of requests, so that a caller's mistake shows."""

import random

import numpy as np

from sightrank.features.feature_map import FeatureMap
from sightrank.features.types import Feature, Lookups
from sightrank_service.runtime.metrics import ServiceMetrics
from sightrank_service.scoring.query import Query


def count_values(feature_map: FeatureMap, query: Query, metrics: ServiceMetrics) -> None:
    """Counts the request's features, and one candidate's. A list counts once, split among its items."""
    sides = [(feature_map.tensors["request"], query.features)]
    if candidates := query.request.candidates:
        sides.append((feature_map.tensors["candidate"], random.choice(candidates).features or {}))
    for tensors, values in sides:
        for feature in (each for group in tensors.values() for each in group):
            if feature.name in feature_map.schema.features:
                is_missing = (value := values.get(feature.name)) in (None, "", [])
                unseen = 0.0 if is_missing else _unseen_share(feature, value)
                metrics.feature_values(feature.name, "missing").inc(is_missing)
                metrics.feature_values(feature.name, "unseen").inc(unseen)
                metrics.feature_values(feature.name, "known").inc(1 - is_missing - unseen)


def _unseen_share(feature: Feature, value: object) -> float:
    if not feature.has_tokens:
        return 0.0
    rows: list[int] = np.ravel(feature.encode([value], Lookups())).tolist()
    return rows.count(feature.vocabulary.unknown) / len(rows)
