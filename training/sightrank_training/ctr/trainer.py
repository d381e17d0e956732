"""Trains a CTR model: a first fit that is validated and calibrated, and a final one on every row."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from sightrank.arrays import Arrays
from sightrank.errors import Invalid
from sightrank.evaluation import Predictions
from sightrank.features.ads import EncoderVersions
from sightrank.spec import Spec
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import fit_calibration
from sightrank_training.ctr.data.layout import lay_out
from sightrank_training.ctr.data.selection import Selection, rows_of
from sightrank_training.ctr.data.splitting import Split, split
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.models.kinds import build_model
from sightrank_training.ctr.models.visual import CodebookWeights
from sightrank_training.ctr.predicting import score
from sightrank_training.ctr.training_loop import Check, Plan, TrainingLoop
from sightrank_training.tensors import tensors

MIN_ROWS = 50
_REFIT_UP_TO_ROWS = 500_000
_DAILY_DRIFT = 0.1
_SAMPLE_ADS = 50_000


@dataclass(frozen=True)
class Trial:
    """A model that has not seen the validation rows, and its calibrated predictions for them."""

    learner: Learner
    batcher: Batcher
    parts: Split
    checks: list[Check]
    plan: Plan
    """The plan up to the best step, which early stopping may have made shorter."""
    validation: Predictions


@dataclass(frozen=True)
class Trainer:
    """Fits models to one dataset, whose encoded ads are `ads`.

    With a `parent` it warm-starts, and drops the users for whom `forget` is true.
    """

    spec: Spec
    encoders: EncoderVersions
    codebook: CodebookWeights | None
    ads: Arrays
    device: torch.device
    parent: Learner | None = None
    forget: Callable[[str], bool] = lambda user_id: False

    def trial(self, rows: Selection, title: str = "Training") -> Trial:
        # A parent has seen the ads already, so holding them out would not make them new.
        parts = split(rows, hold_out_ads=self.parent is None)
        if parts.training.summary.rows < MIN_ROWS // 2:
            raise Invalid(f"too few rows are left once some are held out; training needs {MIN_ROWS}")
        plan = Plan.of(self.spec.train, parts.training.summary.rows)
        learner, batcher, loop = self._start(parts.training, plan, self.parent, _DAILY_DRIFT)
        checks, best_step = loop.train(title, parts.validation)
        scored = score(learner, batcher, parts.validation)
        learner.calibration = fit_calibration(scored.logits, scored.position_effects, scored.rows)
        validation = scored.calibrated(learner.calibration)
        return Trial(learner, batcher, parts, checks, plan._replace(steps=best_step), validation)

    def final(self, trial: Trial, rows: Selection) -> tuple[Learner, Batcher]:
        """Fits every row, with the trial's length and calibration. A large log only adds held-out rows."""
        trial.learner.cpu()
        parent: Learner | None
        if rows.summary.rows > _REFIT_UP_TO_ROWS:
            rows, parent, drift = trial.parts.validation, trial.learner, 0.0
            steps = math.ceil(trial.plan.steps * rows.summary.rows / trial.parts.training.summary.rows)
        else:
            parent, drift, steps = self.parent, _DAILY_DRIFT, trial.plan.steps
        learner, batcher = self.fit(rows, trial.plan._replace(steps=steps), parent, drift)
        learner.calibration = trial.learner.calibration
        # The calibration holds the trial's mean position effect. This fit may have moved some into its bias.
        positions = torch.from_numpy(rows.summary.sample["position"]).long()
        moved = learner.position_bias.cpu() - trial.learner.position_bias
        learner.bias.data += moved[positions].mean().item()
        return learner.cpu(), batcher

    def fit(
        self, rows: Selection, plan: Plan, parent: Learner | None = None, drift: float = 0.0
    ) -> tuple[Learner, Batcher]:
        """One fit, without validation or calibration."""
        learner, batcher, loop = self._start(rows, plan, parent, drift)
        loop.train("Final fit", None)
        return learner, batcher

    def _start(
        self, rows: Selection, plan: Plan, parent: Learner | None, drift: float
    ) -> tuple[Learner, Batcher, TrainingLoop]:
        torch.manual_seed(self.spec.train.seed)
        model = build_model(self.spec, self.encoders, self.codebook)
        layout = lay_out(
            rows, self.ads, model.fields.blocks.end, parent.layout if parent else None, self.forget
        )
        learner, summary = Learner(self.spec, self.encoders, model, layout), rows.summary
        shown = np.flatnonzero(summary.impressions)
        ads = tensors(rows_of(self.ads, shown[:: 1 + len(shown) // _SAMPLE_ADS]))
        by_ad = np.bincount(rows.dataset.ad_tokens, summary.impressions).astype(np.float32)
        impressions = by_ad[rows.dataset.ad_tokens[summary.sample["ad"]]]
        model.fields.fit(tensors(summary.sample | {"ad_impressions": impressions}), ads)
        if parent:
            learner.inherit(parent, drift)
        else:
            learner.bias.data.fill_(math.log((summary.clicks + 1) / (summary.shown - summary.clicks + 1)))
        batcher = Batcher(learner.to(self.device), rows.dataset, self.ads)
        loop = TrainingLoop(learner, batcher, rows, plan)
        if parent is None and (first_stage := model.first_stage()):
            loop.pretrain(first_stage)
        return learner, batcher, loop
