"""The gate of a warm start: which rows are new, and whether the model made from them may go live."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sightrank.clock import DAY
from sightrank.errors import Conflict
from sightrank.evaluation import Predictions, loss_gap
from sightrank.progress import note
from sightrank.registry.ad_priors import AdPriors
from sightrank.registry.model_card import ModelCard
from sightrank_training.ctr.ad_priors import winners_lift
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import Scored
from sightrank_training.ctr.data.dataset import Dataset
from sightrank_training.ctr.data.late_clicks import LEAST_REAL_RATIO, SHIFT_DAYS, without_late_clicks
from sightrank_training.ctr.data.selection import Selection, Summary
from sightrank_training.ctr.data.stray_times import without_stray_times
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.predicting import score
from sightrank_training.ctr.trainer import MIN_ROWS

_SET_ASIDE, _MAX_SCORED_ROWS = 0.1, 300_000
_CLICK_RATE_FACTOR, _CALIBRATION_FACTOR = 2.0, 1.25
_VOLUME_FACTOR, _FIRST_VOLUME = 4, 1 / 50


def daily_impressions(summary: Summary, has_time: bool) -> float:
    """Goes by the middle of the rows, since a few may be dated years ago."""
    days = np.ptp(np.quantile(summary.sample["time"], [0.01, 0.99])) / 0.98 / DAY if has_time else 1
    return float(summary.impressions.sum()) / max(float(days), 1)


def last_real_time(summary: Summary) -> float:
    """The last row's time, or now if a few rows are dated in the future and would hide all later ones."""
    now = time.time()
    return now if np.quantile(summary.sample["time"], 0.99) <= now < summary.last_time else summary.last_time


class Gate:
    """Sets the newest rows aside to judge by. They are after `until`, so the next retraining takes them."""

    def __init__(
        self,
        live: ModelCard,
        learner: Learner,
        batcher: Batcher,
        rows: Selection,
        refused: Sequence[ModelCard],
        live_dataset: Dataset,
        priors: AdPriors,
    ) -> None:
        """`live_dataset` has the same rows with the live model's features, and `priors` are its own."""
        self._live_dataset, self._priors = live_dataset, priors
        self._live, self._learner, self._batcher = live, learner, batcher
        self._has_time, before = rows.dataset.spec.data.time is not None, live.details.training
        self.since = since = before.until if self._has_time else None
        unseen = rows if since is None else rows.where(rows.after(since, before.set_aside))
        self.fresh = without_late_clicks(without_stray_times(unseen), however_many=False)
        self._expected = self._by_live(self.fresh)
        has_shifted = self.fresh.summary.rows and self.fresh.has_days and _has_shifted(self._expected)
        if not has_shifted:
            for span in sorted({span for card in refused if (span := card.details.training.broken_span)}):
                self._leave_out_if_still_broken(*span)
        if (count := self.fresh.summary.rows) < MIN_ROWS:
            raise Conflict(f"the gate refused: only {count} rows are newer than those {live.id} has seen")
        is_newest, self.until, self.set_aside = self.fresh.newest(min(_SET_ASIDE, _MAX_SCORED_ROWS / count))
        self.training, self._newest = self.fresh.without(is_newest), self.fresh.where(is_newest)
        self._click_rate_fault = None if has_shifted else _click_rate(self._expected.rows)

    def _by_live(self, rows: Selection) -> Scored:
        """Allows for the live correction, which shows more of the ads that the model underrates."""
        sample = replace(_sample(rows), dataset=self._live_dataset)
        scored = score(self._learner, self._batcher, sample)
        strengths = self._priors.strengths(self._batcher.translation[scored.rows.ad])
        lift = winners_lift(scored.rows, strengths * len(strengths) / max(rows.summary.rows, 1))
        return scored._replace(rows=scored.rows._replace(pctr=(scored.rows.pctr * lift).clip(max=1)))

    def live_rate(self) -> float:
        """The click rate that the live model gives the training rows."""
        rows = self._by_live(self.training).rows
        return rows.expected_clicks / float(rows.weight.sum())

    def _leave_out_if_still_broken(self, first: float, last: float) -> None:
        """Drops a refused span of rows, so that one broken day does not spoil or block every later one."""

        def inside(block: dict[str, np.ndarray]) -> np.ndarray:
            return (block["time"] >= first) & (block["time"] <= last)

        broken = self.fresh.where(inside)
        if self.fresh.summary.last_time > last and _click_rate(self._by_live(broken).rows):
            note(f"Left out {broken.summary.rows:,} refused rows that still look broken")
            self.fresh = self.fresh.without(inside)
            self._expected = self._by_live(self.fresh)

    @property
    def broken_span(self) -> tuple[float, float] | None:
        summary = self.fresh.summary
        return (summary.first_time, summary.last_time) if self._click_rate_fault and self._has_time else None

    def refusals(self, candidate: Learner, batcher: Batcher) -> list[str]:
        """The log losses are compared at the newest rows' own level, which neither model should follow."""
        ours = score(candidate, batcher, _sample(self._newest)).level_free(candidate.calibration)
        theirs = self._by_live(self._newest).level_free(self._learner.calibration)
        calibration = _calibration(score(candidate, batcher, _sample(self.fresh)).rows, self._expected.rows)
        reasons = [self._volume(), self._click_rate_fault, _log_loss(ours, theirs), calibration]
        return [reason for reason in reasons if reason]

    def _volume(self) -> str | None:
        """Checks impressions a day. A first log may be any size, so after it there is only a floor."""
        before, today = self._live.details.training, daily_impressions(self.fresh.summary, self._has_time)
        ratio = today / before.daily_rows
        is_comparable = before.parent and (before.until is not None) == self._has_time
        least, most = (1 / _VOLUME_FACTOR, _VOLUME_FACTOR**2) if is_comparable else (_FIRST_VOLUME, math.inf)
        if least <= ratio <= most:
            return None
        return f"the volume looks broken: {today:,.0f} impressions a day, against {before.daily_rows:,.0f}"


def _sample(rows: Selection) -> Selection:
    return rows.thinned(_MAX_SCORED_ROWS / max(rows.summary.rows, 1))


def _discrepancy(rows: Predictions, factor: float) -> float | None:
    """Predicted over observed clicks, if that is off by more than `factor` and by more than chance."""
    predicted, observed = rows.expected_clicks, rows.clicks
    ratio = predicted / observed if observed else math.inf
    is_chance = abs(predicted - observed) <= 3 * math.sqrt(predicted)
    return None if is_chance or 1 / factor <= ratio <= factor else ratio


def _click_rate(expected: Predictions) -> str | None:
    if not (ratio := _discrepancy(expected, _CLICK_RATE_FACTOR)):
        return None
    found = f"the new rows have {1 / ratio:.0%} of the clicks that the live model expects"
    return f"the click rate looks broken: {found}"


def _has_shifted(expected: Scored) -> bool:
    """Whether each of the last days is off in the same direction, which makes it a real change."""
    days = (expected.time.max() - expected.time) // DAY
    last = [expected.rows.where(days == day) for day in range(SHIFT_DAYS)]
    ratios = np.array([rows.clicks / max(rows.expected_clicks, 1e-9) for rows in last])
    is_off = (ratios < 1 / _CALIBRATION_FACTOR).all() or (ratios > _CALIBRATION_FACTOR).all()
    is_whole = expected.time.max() - expected.time.min() >= (SHIFT_DAYS - 1) * DAY
    return bool(
        is_whole and is_off and LEAST_REAL_RATIO <= ratios.min() <= ratios.max() <= 1 / LEAST_REAL_RATIO
    )


def _calibration(ours: Predictions, theirs: Predictions) -> str | None:
    """An unusual day puts both models off, so a candidate fails only if it is further off."""
    mine, live = (abs(math.log(rows.expected_clicks / (rows.clicks + 0.5))) for rows in (ours, theirs))
    if mine <= live + 0.1 or not (ratio := _discrepancy(ours, _CALIBRATION_FACTOR)):
        return None
    return f"its calibration is broken: it predicts {ratio:.2f} times the new rows' clicks"


def _log_loss(ours: Predictions, theirs: Predictions) -> str | None:
    """Refuses a log loss that is worse by over two standard errors, so that equal models rarely fail."""
    gap, error = loss_gap(ours, theirs, np.arange(len(ours.pctr)))
    if gap <= 2 * error + 1e-9:
        return None
    mine, live = (np.average(rows.losses, weights=rows.weight) for rows in (ours, theirs))
    return f"its log loss on the newest rows is worse: {mine:.4f}, against the live model's {live:.4f}"
