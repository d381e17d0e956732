"""Scores rows with a learner in torch."""

from collections.abc import Iterable

import numpy as np
import torch

from sightrank.arrays import Arrays
from sightrank.evaluation import Predictions, unsampled
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.calibration import Scored
from sightrank_training.ctr.data.selection import Selection, period_starts, rows_of
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.lookalikes import Lookalikes, appearances
from sightrank_training.tensors import Tensors, tensors

_BATCH_ROWS = 4_096
_LOOKALIKE_ROWS = 200_000


def _newness(learner: Learner, ads: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Which ads are new, and what their lookalikes add to their logits."""
    is_new, added = ads["ad_is_new"], torch.zeros(len(ads["ad_is_new"]))
    if learner.lookalikes and (vectors := appearances(learner.spec, ads)) is not None:
        added[is_new] = learner.lookalikes.biases(vectors[is_new])
    return is_new, added


@torch.no_grad()
def score(
    learner: Learner, batcher: Batcher, blocks: Iterable[Arrays], counted: bool = False, as_new: bool = False
) -> Scored:
    """`counted` says that the learner's pairs include these rows. `as_new` hides every ad's ID."""
    dataset, model = batcher.dataset, learner.model.eval()
    parts, positions, times = [], [np.zeros(0, np.int8)], [np.zeros(0)]
    for block in blocks:
        for start in range(0, len(block["click"]), _BATCH_ROWS):
            rows = rows_of(block, slice(start, start + _BATCH_ROWS))
            batch = batcher.batch(rows, counted, as_new=as_new)
            is_new, added = (each[batch.inputs["candidate_rows"]] for each in _newness(learner, batch.ads))
            batch = batch.to(learner.device)
            table = learner.posterior.means(batch.rows)
            logits = model.score(batch.inputs, model.ad_tables(batch.ads, table), table) + learner.bias
            click, weight = unsampled(rows["click"], rows["weight"], rows["rate"])
            users, ads = dataset.users(rows), dataset.ad_tokens[rows["ad"]]
            parts.append(
                Predictions(
                    (logits.cpu().double() + added).numpy(), click, weight, users, ads, is_new.numpy()
                )
            )
        positions.append(block["position"])
        times.append(block["time"])
    raw, effects = Predictions.joined(parts), learner.effects_by_position()[np.concatenate(positions)]
    scored = Scored(raw, raw.pctr, effects, np.concatenate(times))
    return scored._replace(rows=scored.calibrated(learner.calibration))


def find_lookalikes(
    learner: Learner, batcher: Batcher, rows: Selection, parent: Learner | None
) -> Lookalikes | None:
    """Measures the errors that a learner without lookalikes would make on its own ads, were they new."""
    sample = rows.thinned(_LOOKALIKE_ROWS / rows.summary.rows)
    if appearances(learner.spec, tensors(rows_of(batcher.reduced_ads, slice(1)))) is None:
        return None
    scored = score(learner, batcher, sample, counted=True, as_new=True)
    ads, places = np.unique(np.concatenate([block["ad"] for block in sample]), return_inverse=True)
    vectors = appearances(learner.spec, tensors(rows_of(batcher.reduced_ads, ads)))
    assert vectors is not None
    # Each period gets its own level, so that a season is not taken for its ads' appeal.
    cuts = period_starts(scored.time)[1:] if rows.has_days else ()
    as_new = scored.level_free(learner.calibration, *cuts)._replace(ad=places)
    looks = [(each.encoders, each.spec.names(type="sentence")) for each in (learner, parent or learner)]
    earlier = parent.lookalikes if parent and looks[0] == looks[1] else None
    return Lookalikes.of(vectors, as_new, earlier)
