"""Scores rows with a learner in torch."""

from typing import NamedTuple

import numpy as np
import torch

from sightrank.arrays import Array, sigmoid
from sightrank.evaluation import Predictions, sampling_weights
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import Calibration
from sightrank_training.ctr.data.selection import Selection, rows_of
from sightrank_training.ctr.learner import Learner

_BATCH_ROWS = 4_096


class Scored(NamedTuple):
    """`rows.pctr` is calibrated, for the average position. `logits` are raw, and without the position."""

    rows: Predictions
    logits: Array
    position_effects: Array

    def calibrated(self, calibration: Calibration) -> Predictions:
        return self.rows._replace(pctr=sigmoid(calibration.apply(self.logits, self.rows.is_new)))

    def at_their_positions(self) -> Predictions:
        return self.rows._replace(pctr=sigmoid(self.logits + self.position_effects))


@torch.no_grad()
def score(learner: Learner, batcher: Batcher, selection: Selection) -> Scored:
    dataset, model = selection.dataset, learner.model.eval()
    parts, positions = [], [np.zeros(0, np.int8)]
    for block in selection:
        for start in range(0, len(block["click"]), _BATCH_ROWS):
            rows = rows_of(block, slice(start, start + _BATCH_ROWS))
            batch = batcher.batch(rows).to(learner.device)
            table = learner.posterior.means(batch.rows)
            logits = model.score(batch.inputs, model.ad_tables(batch.ads, table), table) + learner.bias
            is_new = (batch.ads["ad_impressions"] == 0)[batch.inputs["candidate_rows"]].cpu().numpy()
            weight, ads = sampling_weights(rows["click"], rows["rate"]), dataset.ad_tokens[rows["ad"]]
            raw_logits, users = logits.double().cpu().numpy(), dataset.users(rows)
            parts.append(Predictions(raw_logits, rows["click"], weight, users, ads, is_new))
            positions.append(rows["position"])
    raw = Predictions.joined(parts)
    scored = Scored(raw, raw.pctr, learner.position_bias.double().cpu().numpy()[np.concatenate(positions)])
    return scored._replace(rows=scored.calibrated(learner.calibration))
