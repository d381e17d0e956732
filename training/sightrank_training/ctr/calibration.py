"""Turns a model's logits into pCTRs that add up: a slope, an offset for new ads, and a level."""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from sightrank.arrays import Array, sigmoid
from sightrank.clock import HOUR
from sightrank.evaluation import Predictions
from sightrank_training.ctr.click_history import ClickHistory

Values = TypeVar("Values", Array, Tensor)

_MIN_CLICKS = 50
_NOISE_MARGIN = 2


class Calibration(NamedTuple):
    """The offsets give the average slot's logit, so they include `average_position`, its effect."""

    scale: float = 1.0
    old_offset: float = 0.0
    new_offset: float = 0.0
    average_position: float = 0.0

    def offsets(self, is_new: Values) -> Values:
        offsets: Values = self.old_offset + (self.new_offset - self.old_offset) * is_new
        return offsets

    def shifted(self, shift: float) -> "Calibration":
        return self._replace(old_offset=self.old_offset + shift, new_offset=self.new_offset + shift)


class Scored(NamedTuple):
    """Rows with a model's raw logits, and what their `circumstances`, such as the position, add to those.

    `rows.pctr` is calibrated, and includes them.
    """

    rows: Predictions
    logits: Array
    circumstances: Array
    time: Array

    def served_logits(self, calibration: Calibration) -> Array:
        return calibration.scale * self.logits + calibration.offsets(self.rows.is_new)

    def logged_logits(self, calibration: Calibration) -> Array:
        return self.served_logits(calibration) - calibration.average_position + self.circumstances

    def calibrated(self, calibration: Calibration) -> Predictions:
        return self.rows._replace(pctr=sigmoid(self.logged_logits(calibration)))

    def level_free(self, calibration: Calibration, *cuts: float) -> Predictions:
        """The predictions if each period between these times had just the right level."""
        logits, periods = self.logged_logits(calibration), np.searchsorted(cuts, self.time, "right")
        for period in np.unique(periods):
            rows = self.rows.where(part := periods == period)
            logits[part] += shift_to(max(rows.clicks, 0.5), logits[part], rows.weight)
        return self.rows._replace(pctr=sigmoid(logits))


def shift_to(clicks: float, logits: Array, weights: Array) -> float:
    """What to add to the logits so that they expect this many clicks."""
    shift = 0.0
    for _ in range(30):
        rates = sigmoid(logits + shift)
        step = float(np.clip((clicks - weights @ rates) / (weights @ (rates * (1 - rates)) + 1e-12), -1, 1))
        shift += step
        if abs(step) < 1e-6:
            break
    return shift


def beyond_noise(estimate: Array | float, variance: Array | float) -> Array:
    """Shrinks an estimate, to nothing if it is within two standard errors of zero."""
    return np.asarray(estimate * np.maximum(0, 1 - _NOISE_MARGIN**2 * variance / (estimate**2 + 1e-12)))


def with_slope(start: Calibration, validation: Scored, newest_from: float) -> Calibration:
    """Corrects the slope and the new ads' offset by a logistic regression, as far as that is not noise.

    The newest rows get a term of their own, which is dropped: their level says little about tomorrow's.
    Standard errors are over ads or users, since the held-out ones differ from the rest by chance.
    """
    rows, logits = validation.rows, validation.logged_logits(start)
    if min(rows.clicks, rows.weight.sum() - rows.clicks) < _MIN_CLICKS:
        return start
    served = validation.served_logits(start)
    # About this centre, a change of slope leaves the level alone.
    centre = float(np.average(served, weights=rows.weight * sigmoid(logits) * sigmoid(-logits)))
    inputs, terms = np.stack([served - centre, rows.is_new, validation.time >= newest_from], 1), np.zeros(3)
    for _ in range(20):
        rates = sigmoid(logits + inputs @ terms)
        scores = inputs * (rows.weight * (rows.click - rates))[:, None]
        curvature = inputs.T @ (inputs * (rows.weight * rates * (1 - rates))[:, None])
        inverse = np.linalg.inv(curvature + 4 * np.eye(3))
        terms += (step := (inverse @ (scores.sum(0) - 4 * terms)).clip(-0.5, 0.5))
        if abs(step).max() < 1e-4:
            break
    variance = np.diag(inverse)
    users = np.where(rows.user < 0, rows.user.max() + 1 + np.arange(len(scores)), rows.user)
    for cluster in (rows.ad, users):
        sums = np.stack([np.bincount(cluster, column) for column in scores.T], 1)
        variance = np.maximum(variance, np.diag(inverse @ sums.T @ sums @ inverse))
    stretch, for_new, _ = beyond_noise(terms, variance).tolist()
    slope = max(1 + stretch, 0.1)
    old, new = (centre + slope * (offset - centre) for offset in (start.old_offset, start.new_offset))
    return Calibration(slope * start.scale, old, new + for_new, start.average_position)


def with_level(
    start: Calibration,
    sample: Scored,
    fresh: ClickHistory,
    earlier: ClickHistory | None,
    parent_rate: float | None,
) -> tuple[Calibration, ClickHistory]:
    """Sets the level from a sample of the rows that a model was fitted on, whose clicks are `fresh`.

    A warm start also has its parent's history, and the click rate that its parent gives these rows.
    """
    weight, logits, shown = sample.rows.weight, sample.logged_logits(start), fresh.shown.sum()
    rate = _usual_clicks(fresh, earlier, parent_rate) / shown
    rates = sigmoid(logits + shift_to(rate * weight.sum(), logits, weight))
    hours, places = np.unique(sample.time // HOUR, return_inverse=True)
    hourly = np.interp(fresh.hour, hours, np.bincount(places, weight * rates) / np.bincount(places, weight))
    fresh = fresh._replace(expected=fresh.shown * hourly * rate * shown / (fresh.shown @ hourly))
    history = earlier.then(fresh) if earlier else fresh
    clicks = (ratio := history.ratio()) * rate * weight.sum()
    at_positions, served = (shift_to(clicks, each, weight) for each in (logits, sample.served_logits(start)))
    average_position = start.average_position + served - at_positions
    return start.shifted(served)._replace(average_position=average_position), history.scaled(ratio)


def _usual_clicks(fresh: ClickHistory, earlier: ClickHistory | None, parent_rate: float | None) -> float:
    """The clicks that these rows would have had on an ordinary day.

    A day is unusual only as far as both the parent and the plain click rate say so. The parent alone would
    take tiring ads for a falling level, and the plain rate alone would take better traffic for a rising one.
    """
    clicks, shown = max(float(fresh.clicks.sum()), 0.5), float(fresh.shown.sum())
    if not (earlier and parent_rate):
        return clicks
    by_parent, by_rate = parent_rate * shown, earlier.expected.sum() / earlier.shown.sum() * shown
    observed = by_parent * math.exp(beyond_noise(math.log(clicks / by_parent), 1 / min(clicks, by_parent)))
    return float(np.median([observed, by_parent, by_rate]))
