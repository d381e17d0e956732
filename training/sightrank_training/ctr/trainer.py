"""Trains a CTR model: a first fit that is validated and calibrated, and a final one on every row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sightrank.arrays import Arrays
from sightrank.errors import Invalid
from sightrank.evaluation import Predictions
from sightrank.features.ads import EncoderVersions
from sightrank.spec import Spec
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import beyond_noise, with_slope
from sightrank_training.ctr.choosing import is_better, pairs_promise, spares_new_ads
from sightrank_training.ctr.data.layout import Layout, lay_out
from sightrank_training.ctr.data.selection import Selection, rows_of
from sightrank_training.ctr.data.splitting import Split, split
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.levelling import (
    QUICK_SAMPLE_ROWS,
    SAMPLE_ROWS,
    at_their_times,
    set_level,
    set_positions,
)
from sightrank_training.ctr.models.base import Part
from sightrank_training.ctr.models.kinds import build_model
from sightrank_training.ctr.models.visual import CodebookWeights
from sightrank_training.ctr.pair_counting import PairCounter, carried_over
from sightrank_training.ctr.predicting import find_lookalikes, score
from sightrank_training.ctr.training_loop import Check, Plan, TrainingLoop
from sightrank_training.distributed import from_first
from sightrank_training.tensors import tensors

MIN_ROWS = 50
_REFIT_UP_TO_ROWS, _REFIT_TOWER_UP_TO_ROWS = 500_000, 2_000_000
_TOWER_FROM_ROWS = 100_000
_DAILY_DRIFT = 0.1
_SAMPLE_ADS = 50_000
_FULL_PACE_SHARE, _FULL_PACE_CLICKS = 0.25, 10_000


@dataclass(frozen=True)
class Trial:
    """A model that has not seen the validation rows, and its calibrated predictions for them."""

    learner: Learner
    batcher: Batcher
    split: Split
    checks: list[Check]
    plan: Plan
    """The plan up to the best step, which early stopping may have made shorter."""
    validation: Predictions
    level_free: Predictions
    """The same predictions at the held-out rows' own level, for comparing models."""


@dataclass(frozen=True)
class Trainer:
    """Fits models to one dataset, whose encoded ads are `ads`.

    With a `parent` it warm-starts, and drops the users for whom `forget` is true. `parent_rate` is the
    click rate that the parent gives the rows.
    """

    spec: Spec
    encoders: EncoderVersions
    codebook: CodebookWeights | None
    ads: Arrays
    device: torch.device
    parent: Learner | None = None
    forget: Callable[[str], bool] = lambda user_id: False
    parent_rate: float | None = None

    def trial(self, rows: Selection, title: str = "Training") -> Trial:
        """A first training of the default kind tries the optional parts. A warm start keeps its parent's."""
        # A parent has seen the ads already, so holding them out would not make them new.
        held = split(rows, hold_out_ads=self.parent is None)
        if held.training.summary.rows < MIN_ROWS // 2:
            raise Invalid(f"too few rows are left once some are held out; training needs {MIN_ROWS}")
        plain = self._trial(held, self.parent.model.parts if self.parent else (), self._pace(rows), title)
        if self.parent or self.spec.model.kind != "factorized" or not plain.level_free.clicks:
            return plain
        counter = PairCounter(held.training, plain.learner.layout, None)
        promising = from_first(
            lambda: pairs_promise(counter.pairs, plain.batcher, held.validation, plain.level_free)
        )
        options: list[tuple[Part, ...]] = [("pairs",)] if promising else []
        if self.spec.tensors("request") and held.training.summary.rows >= _TOWER_FROM_ROWS:
            options.append(("pairs", "tower") if promising else ("tower",))
        best = plain
        for parts in options:
            other = self._trial(held, parts, 1.0, f"{title} with {' and '.join(parts)}", counter)
            if from_first(partial(is_better, other.level_free, best.level_free)):
                best = other
        return best

    def _trial(
        self,
        held: Split,
        parts: tuple[Part, ...],
        pace: float,
        title: str,
        counter: PairCounter | None = None,
    ) -> Trial:
        planned = Plan.for_tower if self._trains_in_halves(parts) else Plan.of
        plan = planned(self.spec.train, held.training.summary.rows)._replace(pace=pace)
        learner, batcher, loop = self._start(
            held.training, plan, parts, self.parent, counter or held.training
        )
        checks, best_step = loop.train(title, held)
        set_level(learner, batcher, held.training, QUICK_SAMPLE_ROWS, self.parent, self.parent_rate)
        scored = score(learner, batcher, held.validation)
        if self.parent is None or self.parent.lookalikes:
            learner.lookalikes = find_lookalikes(learner, batcher, held.training, self.parent)
        if learner.lookalikes:
            with_them = score(learner, batcher, held.validation)
            if self.parent or from_first(partial(spares_new_ads, with_them, scored, learner.calibration)):
                scored = with_them
            else:
                learner.lookalikes = None
        scored = at_their_times(scored, learner, batcher, held)
        learner.calibration = calibration = with_slope(learner.calibration, scored, held.newest_from)
        predictions = scored.calibrated(calibration), scored.level_free(calibration, held.newest_from)
        return Trial(learner, batcher, held, checks, plan._replace(steps=best_step), *predictions)

    def final(self, trial: Trial, rows: Selection) -> tuple[Learner, Batcher]:
        """Fits every row, with the trial's parts, length and slope.

        A large log only adds the held-out rows to the trial, and a tower resumes it on every row.
        """
        trial.learner.cpu()
        trial.batcher.counter, parts, steps = None, trial.learner.model.parts, trial.plan.steps
        fitted, parent, trained = rows, self.parent, trial.split.training.summary.rows
        if rows.summary.rows > (_REFIT_TOWER_UP_TO_ROWS if "tower" in parts else _REFIT_UP_TO_ROWS):
            fitted, parent = trial.split.validation, trial.learner
        if parent is trial.learner or "tower" in parts:
            steps = math.ceil(steps * fitted.summary.rows / trained)
        learner, batcher, loop = self._start(fitted, trial.plan._replace(steps=steps), parts, parent, rows)
        if parent is None and self._trains_in_halves(parts):
            learner.resume(trial.learner)
        loop.train("Final fit", None)
        learner.calibration = trial.learner.calibration
        set_positions(learner, batcher, rows)
        set_level(learner, batcher, rows, SAMPLE_ROWS, self.parent, self.parent_rate)
        if trial.learner.lookalikes:
            learner.lookalikes = find_lookalikes(learner, batcher, rows, self.parent)
        return learner.cpu(), batcher

    def fit(self, rows: Selection, plan: Plan) -> Learner:
        """One fit, without optional parts, validation or calibration."""
        learner, _, loop = self._start(rows, plan, (), None, rows)
        loop.train("Training", None)
        return learner

    def _trains_in_halves(self, parts: tuple[Part, ...]) -> bool:
        """A tower is slow to train, so its trial is the first half of its training, and is not repeated."""
        return "tower" in parts and not self.parent and not self.spec.train.epochs

    def _count_pairs(self, rows: Selection, layout: Layout, pace: float) -> PairCounter:
        if not (self.parent and self.parent.pairs):
            return PairCounter(rows, layout, None)
        name = self.spec.data.user_id
        before, now = (each.vocabularies[name].rows if name else {} for each in (self.parent.layout, layout))
        gone = [user for user in before if user not in now or self.forget(user)]
        return PairCounter(rows, layout, carried_over(self.parent.pairs, name, gone, 1 - _DAILY_DRIFT * pace))

    def _pace(self, rows: Selection) -> float:
        """Little data must mean little change, so a warm start goes by its clicks against its parent's."""
        if not (self.parent and self.parent.click_history):
            return 1.0
        enough = min(_FULL_PACE_SHARE * self.parent.click_history.clicks.sum(), _FULL_PACE_CLICKS)
        return min(float((rows.summary.clicks + 1) / (enough + 1)), 1.0)

    def _start(
        self,
        rows: Selection,
        plan: Plan,
        parts: tuple[Part, ...],
        parent: Learner | None,
        counted: Selection | PairCounter,
    ) -> tuple[Learner, Batcher, TrainingLoop]:
        """`counted` is the rows whose pairs the model gets, or those pairs."""
        torch.manual_seed(self.spec.train.seed)
        model = build_model(self.spec, self.encoders, self.codebook, parts)
        is_warm_start = parent is not None and parent is self.parent
        forget = self.forget if is_warm_start else None
        layout = lay_out(rows, self.ads, model.fields.blocks.end, parent.layout if parent else None, forget)
        learner, summary = Learner(self.spec, self.encoders, model, layout), rows.summary
        shown = np.flatnonzero(summary.impressions)
        ads = tensors(rows_of(self.ads, shown[:: 1 + len(shown) // _SAMPLE_ADS]))
        by_ad = np.bincount(rows.dataset.ad_tokens, summary.impressions).astype(np.float32)
        impressions = by_ad[rows.dataset.ad_tokens[summary.sample["ad"]]]
        model.fields.fit(tensors(summary.sample | {"ad_impressions": impressions}), ads)
        if parent:
            learner.inherit(parent, _DAILY_DRIFT * plan.pace**2 if is_warm_start else 0)
            if is_warm_start and self.parent_rate:
                # The bias takes an unusual day's click rate at once, before the day's ads can.
                expected, clicks = self.parent_rate * summary.shown, summary.clicks + 0.5
                odds = clicks / expected * (summary.shown - expected + 0.5) / (summary.shown - clicks + 1)
                learner.bias.data += float(beyond_noise(math.log(odds), 1 / min(clicks, expected)))
        else:
            learner.bias.data.fill_(math.log((summary.clicks + 1) / (summary.shown - summary.clicks + 1)))
        batcher = Batcher(learner.to(self.device), rows.dataset, self.ads)
        if "pairs" in parts:
            batcher.counter = (
                self._count_pairs(counted, layout, plan.pace) if isinstance(counted, Selection) else counted
            )
            learner.pairs = batcher.counter.pairs_for(layout)
        loop = TrainingLoop(learner, batcher, rows, plan)
        if parent is None and (first_stage := model.first_stage()):
            loop.pretrain(first_stage)
        return learner, batcher, loop
