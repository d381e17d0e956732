"""What each feature is worth: how much the held-out log loss rises when its values are shuffled.

This is permutation importance. It only scores rows, so it suits every model kind.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.evaluation import Z_95, Predictions, loss_gap
from sightrank_training.ctr.data.dataset import stacked
from sightrank_training.ctr.data.selection import rows_of
from sightrank_training.ctr.models.fields import picture_field
from sightrank_training.ctr.predicting import score
from sightrank_training.ctr.trainer import Trial

_MIN_ROWS, _MAX_ROWS = 3_000, 20_000
_COST = 0.25
"""Between those limits, all the shuffles together score this many rows for each row trained on."""
_ROUNDS = 3
"""An ad gets one other ad's value for all of its rows, so the sample is cut up to give it several."""


class Worth(NamedTuple):
    """`rise` is a share of the log loss, and `margin` is half of its 95% interval."""

    name: str
    side: str
    type: str
    rise: float
    margin: float


class Ranking(NamedTuple):
    """The features, most valuable first, and how many rows measured them."""

    features: list[Worth]
    rows: int


class _Input(NamedTuple):
    """A feature, and where its values are: a column, or the whole, of each of some tensors."""

    name: str
    side: str
    type: str
    tensors: Sequence[str]
    column: int | slice


def feature_worth(trial: Trial) -> Ranking | None:
    """None if the held-out rows lack either clicks or non-clicks."""
    if not trial.validation.click.any() or (trial.validation.click == 1).all():
        return None
    inputs, random = list(_inputs(trial)), np.random.default_rng(0)
    size = np.clip(_COST * trial.split.training.summary.rows / len(inputs), _MIN_ROWS, _MAX_ROWS)
    sample = _sample(trial, size, random)
    count = len(sample["ad"])
    rounds = [
        rows_of(sample, rows) for rows in np.array_split(random.permutation(count), min(_ROUNDS, count))
    ]
    intact = [_predict(trial, rows) for rows in rounds]
    donors = [_donors(rows, random) for rows in intact]
    before, features = Predictions.joined(intact), []
    for each in inputs:
        after = Predictions.joined(
            [_shuffled(trial, each, *pair) for pair in zip(rounds, donors, strict=True)]
        )
        # An ad's rows err together, but a few ads would show too little of the rows' own noise.
        rise, error = max(loss_gap(after, before, clusters) for clusters in (before.ad, np.arange(count)))
        features.append(Worth(each.name, each.side, each.type, rise, Z_95 * error))
    return Ranking(sorted(features, key=lambda feature: -feature.rise), count)


def _inputs(trial: Trial) -> Iterator[_Input]:
    spec = trial.learner.spec
    for tensor, names in spec.tensors().items():
        for column, name in enumerate(names):
            feature = spec.inputs[name]
            yield _Input(
                name, feature.side, feature.type if name in spec.features else "ID", [tensor], column
            )
    if trial.learner.encoders.codebook:
        tensors = [name for name in ("picture_vectors", "visual_ids") if name in trial.batcher.reduced_ads]
        yield _Input(picture_field(spec), "ad", "picture", tensors, slice(None))


def _sample(trial: Trial, size: float, random: np.random.Generator) -> Arrays:
    """About `size` held-out rows, reweighted. Up to half have clicks, since rare clicks tell the most."""
    clicked = int(np.count_nonzero(trial.validation.click))
    wanted, others = min(clicked, size / 2), len(trial.validation.click) - clicked
    blocks = []
    for block in trial.split.validation:
        chances = np.where(block["click"] > 0, wanted / clicked, min((size - wanted) / max(others, 1), 1))
        kept = np.flatnonzero(random.random(len(chances)) < chances)
        blocks.append(rows_of(block | {"weight": block["weight"] / chances}, kept))
    return stacked(blocks)


def _donors(rows: Predictions, random: np.random.Generator) -> Array:
    """For each row, the row whose value it takes. New ads draw from new ads, so that they stay new."""
    donors = np.zeros(len(rows.ad), int)
    for group in (np.flatnonzero(rows.is_new == is_new) for is_new in np.unique(rows.is_new)):
        donors[group] = random.choice(group, len(group), p=rows.weight[group] / rows.weight[group].sum())
    return donors


def _shuffled(trial: Trial, feature: _Input, rows: Arrays, donors: Array) -> Predictions:
    is_of_ads = feature.side == "ad"
    source = trial.batcher.reduced_ads if is_of_ads else rows
    places = rows["ad"] if is_of_ads else np.arange(len(donors))
    changed = {name: source[name].copy() for name in feature.tensors}
    for name, values in changed.items():
        values[places, feature.column] = source[name][places[donors], feature.column]
    return _predict(trial, rows, changed) if is_of_ads else _predict(trial, rows | changed)


def _predict(trial: Trial, rows: Arrays, changed_ads: Arrays | None = None) -> Predictions:
    """Predictions at the rows' own level, so that a feature earns nothing by moving all of them alike."""
    scored = score(trial.learner, trial.batcher.with_ads(changed_ads or {}), [rows])
    return scored.level_free(trial.learner.calibration)
