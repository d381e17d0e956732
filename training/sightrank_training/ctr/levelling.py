"""Measures a fitted model's level and position effects on a sample of its own rows."""

import numpy as np
import torch

from sightrank.clock import HOUR
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import Scored, shift_to, with_level
from sightrank_training.ctr.click_history import ClickHistory
from sightrank_training.ctr.data.selection import Selection, period_starts, periods_of
from sightrank_training.ctr.data.splitting import Split
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.position_errors import position_errors
from sightrank_training.ctr.predicting import score

QUICK_SAMPLE_ROWS, SAMPLE_ROWS = 40_000, 120_000
_POSITION_ROWS = 500_000


def set_level(
    learner: Learner,
    batcher: Batcher,
    rows: Selection,
    sample_rows: int,
    parent: Learner | None,
    parent_rate: float | None,
) -> None:
    """The clicks are counted in full. Only what the model expects is taken from a sample."""
    earlier = parent.click_history if parent else None
    fresh = ClickHistory.of(rows, earlier)
    window = rows.where(lambda block: block["time"] >= fresh.hour[0] * HOUR) if rows.has_days else rows
    sample = score(learner, batcher, window.thinned(sample_rows / fresh.rows.sum()), counted=True)
    learner.calibration, learner.click_history = with_level(
        learner.calibration, sample, fresh, earlier, parent_rate
    )


def set_positions(learner: Learner, batcher: Batcher, rows: Selection) -> None:
    """Corrects the position effects. The level depends on them, so it is set afterwards."""
    if len(np.unique(rows.summary.sample["position"])) < 2:
        return
    sample = rows.where(lambda block: block["position"] > 0).thinned(_POSITION_ROWS / rows.summary.rows)
    scored = score(learner, batcher, sample, counted=True)
    if scored.rows.clicks:
        positions = np.concatenate([block["position"] for block in sample])
        seen, errors = position_errors(scored.level_free(learner.calibration), positions)
        learner.position_bias.data[seen.tolist()] += torch.from_numpy(errors).to(learner.position_bias)


def at_their_times(validation: Scored, learner: Learner, batcher: Batcher, held: Split) -> Scored:
    """Gives the held-out ads' rows the level of their own time, so that a season is not taken for newness."""
    is_earlier, rows = validation.time < held.newest_from, held.training
    if not is_earlier.any():
        return validation
    sample = score(learner, batcher, rows.thinned(QUICK_SAMPLE_ROWS / rows.summary.rows), counted=True)
    starts = period_starts(sample.time)
    _, shown, clicks = rows.tally(starts)
    logits, weight = sample.logged_logits(learner.calibration), sample.rows.weight
    periods, theirs = (periods_of(each.time, starts) for each in (sample, validation))
    shifts = [
        shift_to(rate * weight[periods == index].sum(), logits[periods == index], weight[periods == index])
        for index, rate in enumerate((clicks + 0.5) / (shown + 1))
    ]
    return validation._replace(circumstances=validation.circumstances + is_earlier * np.take(shifts, theirs))
