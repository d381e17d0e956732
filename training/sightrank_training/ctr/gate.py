"""The gate of a warm start: which rows are new, and whether the model made from them may go live."""

import math
import time
from collections.abc import Sequence

import numpy as np

from sightrank.clock import DAY
from sightrank.errors import Conflict
from sightrank.evaluation import Predictions
from sightrank.progress import note
from sightrank.registry.model_card import ModelCard
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.data.selection import Selection, Summary
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.predicting import score
from sightrank_training.ctr.trainer import MIN_ROWS

_SET_ASIDE, _MAX_SET_ASIDE_ROWS = 0.1, 500_000
_CLICK_RATE_FACTOR, _CALIBRATION_FACTOR = 2.0, 1.25
_VOLUME_FACTOR, _FIRST_VOLUME = 4, 1 / 50


def daily_rows(summary: Summary, has_time: bool) -> float:
    return summary.rows / max((summary.last_time - summary.first_time) / DAY if has_time else 1, 1)


def last_real_time(summary: Summary) -> float:
    """The last row's time, or now if a few rows are dated in the future and would hide all later ones."""
    now = time.time()
    return now if np.quantile(summary.sample["time"], 0.99) <= now < summary.last_time else summary.last_time


def _unseen(rows: Selection, since: float, set_aside: int) -> Selection:
    tied = [block["order"] for block in rows.where(lambda block: block["time"] == since)] if set_aside else []
    first = np.concatenate(tied)[-set_aside:][0] if tied else math.inf
    return rows.where(lambda b: (b["time"] > since) | (b["time"] == since) & (b["order"] >= first))


class Gate:
    """Sets the newest rows aside to judge by. They are after `until`, so the next retraining takes them."""

    def __init__(
        self,
        live: ModelCard,
        learner: Learner,
        batcher: Batcher,
        rows: Selection,
        refused: Sequence[ModelCard],
    ) -> None:
        self._live, self._learner, self._batcher = live, learner, batcher
        self._has_time = rows.dataset.spec.data.time is not None
        self.since = since = live.details.training.until if self._has_time else None
        self.fresh = rows if since is None else _unseen(rows, since, live.details.training.set_aside)
        for span in sorted({span for card in refused if (span := card.details.training.broken_span)}):
            self._leave_out_if_still_broken(*span)
        if (count := self.fresh.summary.rows) < MIN_ROWS:
            raise Conflict(f"the gate refused: only {count} rows are newer than those {live.id} has seen")
        is_newest, self.until = self.fresh.newest(min(_SET_ASIDE, _MAX_SET_ASIDE_ROWS / count))
        self.training, self._newest = self.fresh.without(is_newest), self.fresh.where(is_newest)
        self.set_aside = self._newest.where(lambda block: block["time"] == self.until).summary.rows
        self._click_rate_fault = self._click_rate(self.fresh)

    def _leave_out_if_still_broken(self, first: float, last: float) -> None:
        """Drops a refused span of rows, so that one broken day does not spoil or block every later one."""

        def inside(block: dict[str, np.ndarray]) -> np.ndarray:
            return (block["time"] >= first) & (block["time"] <= last)

        if self.fresh.summary.last_time > last and self._click_rate(broken := self.fresh.where(inside)):
            note(f"Left out {broken.summary.rows:,} refused rows that still look broken")
            self.fresh = self.fresh.without(inside)

    def _click_rate(self, rows: Selection) -> str | None:
        share = _MAX_SET_ASIDE_ROWS / max(rows.summary.rows, 1)
        expected = score(self._learner, self._batcher, rows.where(lambda block: block["draw"] < share)).rows
        if ratio := _discrepancy(expected, _CLICK_RATE_FACTOR):
            return (
                f"the click rate looks broken: the new rows have {1 / ratio:.0%} "
                "of the clicks that the live model expects"
            )
        return None

    @property
    def broken_span(self) -> tuple[float, float] | None:
        summary = self.fresh.summary
        return (summary.first_time, summary.last_time) if self._click_rate_fault and self._has_time else None

    def refusals(self, candidate: Learner, batcher: Batcher) -> list[str]:
        ours = score(candidate, batcher, self._newest).rows
        theirs = score(self._learner, self._batcher, self._newest).rows
        reasons = [self._volume(), self._click_rate_fault, _log_loss(ours, theirs)]
        if ratio := _discrepancy(ours, _CALIBRATION_FACTOR):
            reasons.append(f"its calibration is broken: it predicts {ratio:.2f} times the newest clicks")
        return [reason for reason in reasons if reason]

    def _volume(self) -> str | None:
        """Checks rows a day. A first model's log may be any size, so after it there is only a low floor."""
        before, today = self._live.details.training, daily_rows(self.fresh.summary, self._has_time)
        ratio = today / before.daily_rows
        least, most = (1 / _VOLUME_FACTOR, _VOLUME_FACTOR**2) if before.parent else (_FIRST_VOLUME, math.inf)
        if least <= ratio <= most:
            return None
        return f"the volume looks broken: {today:,.0f} rows a day, against {before.daily_rows:,.0f}"


def _discrepancy(rows: Predictions, factor: float) -> float | None:
    """Predicted over observed clicks, if that is off by more than `factor` and by more than chance."""
    predicted, observed = float(rows.weight @ rows.pctr), float(rows.click.sum())
    ratio = predicted / observed if observed else math.inf
    is_chance = abs(predicted - observed) <= 3 * math.sqrt(predicted)
    return None if is_chance or 1 / factor <= ratio <= factor else ratio


def _log_loss(ours: Predictions, theirs: Predictions) -> str | None:
    """Refuses a log loss that is worse by over two standard errors, so that equal models rarely fail."""
    gaps = (ours.losses - theirs.losses) * ours.weight / ours.weight.mean()
    if gaps.mean() <= 2 * gaps.std() / math.sqrt(len(gaps)):
        return None
    mine, live = (np.average(rows.losses, weights=rows.weight) for rows in (ours, theirs))
    return f"its log loss on the newest rows is worse: {mine:.4f}, against the live model's {live:.4f}"
