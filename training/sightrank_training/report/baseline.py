"""The baseline for RelaImpr: each ad's past click rate, times each user's."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.evaluation import auc
from sightrank_training.ctr.trainer import Trial

_MAX_BLOCKS = 64
_PRIOR_CLICKS = 3
_MIN_SKILL = 0.01


class Comparison(NamedTuple):
    """The baseline's AUC and the model's gain on it, for all, old and new ads."""

    training_rows: int
    aucs: dict[str, float | None]
    relaimpr: dict[str, float | None]


def relative_improvement(model: float | None, baseline: float | None) -> float | None:
    """RelaImpr. Against a baseline that is hardly better than chance, it is only noise."""
    if model is None or baseline is None or baseline < 0.5 + _MIN_SKILL:
        return None
    return (model - 0.5) / (baseline - 0.5) - 1


def compare_with_baseline(trial: Trial) -> Comparison:
    dataset, held_out = trial.split.training.dataset, trial.validation
    blocks = [
        (
            block["click"] * block["weight"],
            block["weight"],
            dataset.ad_tokens[block["ad"]],
            dataset.users(block),
        )
        for block in islice(trial.split.training, _MAX_BLOCKS)
    ]
    click, weight, ads, users = map(np.concatenate, zip(*blocks, strict=True))

    def lift(seen: Array, asked: Array) -> Array:
        """Clicks over expected clicks, shrunk towards 1. Rows without a user count as one more user."""
        size = dataset.token_count + 1
        clicks, shown = np.bincount(seen + 1, click, size), np.bincount(seen + 1, weight, size)
        lifts: Array = (clicks + _PRIOR_CLICKS) / (shown * click.sum() / weight.sum() + _PRIOR_CLICKS)
        return lifts.take(asked + 1)

    baseline = held_out._replace(pctr=lift(ads, held_out.ad) * lift(users, held_out.user))
    aucs = {name: auc(rows) for name, rows in baseline.groups().items()}
    gains = {name: relative_improvement(auc(rows), aucs[name]) for name, rows in held_out.groups().items()}
    return Comparison(len(click), aucs, gains)
