"""Corrects a model's logits by the error that validation shows, as far as that is more than noise."""

from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from sightrank.arrays import Array, sigmoid
from sightrank.evaluation import Predictions

Values = TypeVar("Values", Array, Tensor)

_MIN_CLICKS = 50
_NOISE_MARGIN = 2


class Calibration(NamedTuple):
    scale: float = 1.0
    old_offset: float = 0.0
    new_offset: float = 0.0

    def offsets(self, is_new: Values) -> Values:
        offsets: Values = self.old_offset + (self.new_offset - self.old_offset) * is_new
        return offsets

    def apply(self, logits: Array, is_new: Array) -> Array:
        return self.scale * logits + self.offsets(is_new)


def fit_calibration(logits: Array, position_effects: Array, rows: Predictions) -> Calibration:
    """Fits a slope and offsets for the average position, so that served pCTRs add up to the clicks."""
    centre = float(logits.mean()) if len(logits) else 0.0
    stretch, old, new = _corrections(logits - centre, logits + position_effects, rows)
    fitted = Calibration(1 + stretch, old - stretch * centre, new - stretch * centre)
    shift = _average_effect(fitted.apply(logits, rows.is_new), position_effects, rows.weight)
    return fitted._replace(old_offset=fitted.old_offset + shift, new_offset=fitted.new_offset + shift)


def _corrections(centred: Array, logits: Array, rows: Predictions) -> list[float]:
    """A logistic regression, each of whose terms is shrunk by its standard error over ads or users.

    The held-out ads and the newest users differ from the rest by chance, and fitting that would miscalibrate.
    """
    if min(rows.click.sum(), (~rows.click).sum()) < _MIN_CLICKS:
        return [0.0, 0.0, 0.0]
    inputs, terms = np.stack([centred, ~rows.is_new, rows.is_new], 1), np.zeros(3)
    for _ in range(20):
        rates = sigmoid(logits + inputs @ terms)
        scores = inputs * (rows.weight * (rows.click - rates))[:, None]
        curvature = inputs.T @ (inputs * (rows.weight * rates * (1 - rates))[:, None])
        inverse = np.linalg.inv(curvature + 4 * np.eye(3))
        terms += (inverse @ (scores.sum(0) - 4 * terms)).clip(-0.5, 0.5)
    variance = np.diag(inverse)
    users = np.where(rows.user < 0, rows.user.max() + 1 + np.arange(len(scores)), rows.user)
    for cluster in (rows.ad, users):
        sums = np.stack([np.bincount(cluster, column) for column in scores.T], 1)
        variance = np.maximum(variance, np.diag(inverse @ sums.T @ sums @ inverse))
    kept = terms * np.maximum(0, 1 - _NOISE_MARGIN**2 * variance / (terms**2 + 1e-12))
    return [max(float(kept[0]), -0.9), float(kept[1]), float(kept[2])]


def _average_effect(logits: Array, position_effects: Array, weights: Array) -> float:
    shift, clicks = 0.0, weights @ sigmoid(logits + position_effects)
    for _ in range(20 if position_effects.any() else 0):
        rates = sigmoid(logits + shift)
        shift += float(np.clip((clicks - weights @ rates) / (weights @ (rates * (1 - rates))), -1, 1))
    return shift
