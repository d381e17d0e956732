"""Scores rows with a learner in torch."""

import numpy as np
import torch

from sightrank.evaluation import Predictions, unsampled
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import Scored
from sightrank_training.ctr.data.selection import Selection, rows_of
from sightrank_training.ctr.learner import Learner

_BATCH_ROWS = 4_096


@torch.no_grad()
def score(learner: Learner, batcher: Batcher, selection: Selection, counted: bool = False) -> Scored:
    """`counted` says that the learner's pairs include these rows."""
    dataset, model = selection.dataset, learner.model.eval()
    parts, positions, times = [], [np.zeros(0, np.int8)], [np.zeros(0)]
    for block in selection:
        for start in range(0, len(block["click"]), _BATCH_ROWS):
            rows = rows_of(block, slice(start, start + _BATCH_ROWS))
            batch = batcher.batch(rows, counted).to(learner.device)
            table = learner.posterior.means(batch.rows)
            logits = model.score(batch.inputs, model.ad_tables(batch.ads, table), table) + learner.bias
            is_new = (batch.ads["ad_impressions"] == 0)[batch.inputs["candidate_rows"]].cpu().numpy()
            click, weight = unsampled(rows["click"], rows["weight"], rows["rate"])
            users, ads = dataset.users(rows), dataset.ad_tokens[rows["ad"]]
            parts.append(Predictions(logits.double().cpu().numpy(), click, weight, users, ads, is_new))
        positions.append(block["position"])
        times.append(block["time"])
    raw, effects = Predictions.joined(parts), learner.effects_by_position()[np.concatenate(positions)]
    scored = Scored(raw, raw.pctr, effects, np.concatenate(times))
    return scored._replace(rows=scored.calibrated(learner.calibration))
