"""Turns what a batch told of its impressions into what that adds to the live figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.clock import HOUR
from sightrank.registry.ad_priors import corrected
from sightrank.storage.outcomes import Outcome
from sightrank_service.feedback.open_requests import Change
from sightrank_service.feedback.trained_models import TrainedModels


class Gains(NamedTuple):
    """For each change, the figure after it less the figure before, so the order of events does not matter.

    `expected` is the model's own pCTR, and `predicted` the one that was served, both at the logged position.
    """

    impressions: Array
    clicks: Array
    predicted: Array
    charge: Array
    expected: Array
    expected_before: Array


def gains_of(changes: Sequence[Change], models: TrainedModels, window_seconds: float) -> Gains:
    again = [place for place, change in enumerate(changes) if change.before]
    states = [(each, each.after) for each in changes] + [
        (each, each.before) for each in changes if each.before
    ]
    served_by = [change.request.model for change, _ in states]
    positions = np.array([reported.position for _, reported in states], float)
    pctr = np.array([change.rated.model_pctr for change, _ in states])
    served = corrected(pctr, np.array([change.rated.factor for change, _ in states]))
    figures = np.array(
        [
            np.ones(len(states)),
            [reported.is_click(change.request.scored, window_seconds) for change, reported in states],
            models.at_positions(served_by, served, positions),
            [reported.charge for _, reported in states],
            models.at_positions(served_by, pctr, positions),
        ]
    )
    after, before = figures[:, : len(changes)], np.zeros((len(figures), len(changes)))
    before[:, again] = figures[:, len(changes) :]
    return Gains._make([*(after - before), before[-1]])


def outcomes_of(changes: Sequence[Change], gains: Gains) -> list[tuple[int, Outcome]]:
    """The gains by hour, model, and whether the ad is new."""
    numbers: dict[tuple[float, str, bool], int] = {}
    keys = ((each.request.scored // HOUR, each.request.model, each.rated.new_ad) for each in changes)
    groups = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    sums = zip(*(np.bincount(groups, column).tolist() for column in gains[:4]), strict=True)
    return [
        (int(hour * HOUR), Outcome(model, new_ad, round(impressions), round(clicks), predicted, charge))
        for (hour, model, new_ad), (impressions, clicks, predicted, charge) in zip(numbers, sums, strict=True)
    ]
