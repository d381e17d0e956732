"""Decides from validation rows when to stop, and whether an optional part is worth what it costs to serve."""

import numpy as np

from sightrank.evaluation import Predictions, loss_gap
from sightrank.features.pairs import Pairs
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import Calibration, Scored, beyond_noise
from sightrank_training.ctr.data.selection import Selection
from sightrank_training.ctr.models.pair_join import pair_features
from sightrank_training.tensors import tensors

_LEAST_GAIN = 0.002
_CLEAR_LOSS = 0.02  # until the learning rate falls, smaller gaps are often the optimiser's noise
_PATIENCE = 2


def is_better(ours: Predictions, theirs: Predictions) -> bool:
    """Old and new ads are judged apart, or the noise of a few held-out ads could hide the others' gain."""
    change = 0.0
    for chosen in filter(np.any, (ours.is_new, ~ours.is_new)):
        mine, other = ours.where(chosen), theirs.where(chosen)
        gap, error = loss_gap(mine, other, mine.ad)
        change += float(beyond_noise(gap, error**2)) * (other.weight @ other.losses)
    return bool(change < -_LEAST_GAIN * (theirs.weight @ theirs.losses))


def spares_new_ads(ours: Scored, theirs: Scored, calibration: Calibration) -> bool:
    """Whether new ads lose less than a standard error. So few are held out that they cannot prove a gain."""
    mine, other = (each.level_free(calibration).groups()["new"] for each in (ours, theirs))
    if not mine.clicks:
        return False
    gap, error = loss_gap(mine, other, mine.ad)
    return gap < error


class EarlyStopping:
    """Judges each check against the best so far. Errors are over ads, as a few held-out ones sway a loss."""

    def __init__(self) -> None:
        self._best: Predictions | None = None
        self._strikes = 0

    def judge(self, rows: Predictions) -> tuple[bool, bool]:
        """Whether to keep this check, and whether to stop. Of two equals, the later one wins."""
        gap, error = loss_gap(rows, self._best, rows.ad) if self._best else (-1.0, 0.0)
        if gap < 0:
            self._best = rows
        self._strikes = self._strikes + 1 if gap > max(_CLEAR_LOSS, 2 * error) else 0
        return gap <= max(_LEAST_GAIN, 2 * error), self._strikes == _PATIENCE


def pairs_promise(pairs: Pairs, batcher: Batcher, validation: Selection, without: Predictions) -> bool:
    """A score test of whether pair counts explain a model's errors. It is far quicker than a fit."""
    blocks = (batcher.pair_inputs(pairs, batcher.inputs(block, True), False, False) for block in validation)
    features = np.concatenate([pair_features(tensors(block)).numpy() for block in blocks])
    errors, spread = without.click - without.pctr, without.pctr * (1 - without.pctr)
    features -= np.average(features, 0, without.weight * spread)
    scores = (without.weight * errors) @ features
    curvature = features.T @ (features * (without.weight * spread)[:, None].astype(np.float32))
    gain = scores @ np.linalg.solve(curvature + np.eye(len(scores)), scores) / 2
    # By chance alone, each feature gains half a unit of log-likelihood.
    return bool(gain - len(scores) > _LEAST_GAIN * (without.weight @ without.losses))
