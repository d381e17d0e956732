"""A t-SNE map of what the USM layer makes of validation rows, as in that paper's Fig. 5."""

import numpy as np
import torch

from sightrank.arrays import Array
from sightrank_training.ctr.models.wide_deep import WideDeep
from sightrank_training.ctr.predicting import score
from sightrank_training.ctr.trainer import Trial

_POINTS, _MIN_POINTS = 600, 10


def usm_map(trial: Trial) -> tuple[Array, Array] | None:
    """Points, [N, 2], and their pCTRs. U is never built, so this maps the layer that it is folded into."""
    model = trial.learner.model
    if not (isinstance(model, WideDeep) and model.usm):
        return None
    share, random = _POINTS / max(len(trial.validation.pctr), 1), np.random.default_rng(0)
    rows = trial.split.validation.where(lambda block: random.random(len(block["click"])) < share)
    hidden: list[torch.Tensor] = []
    with model.layers.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0].cpu())):
        pctr = score(trial.learner, trial.batcher, rows).rows.pctr
    if len(pctr) < _MIN_POINTS or not (vectors := torch.cat(hidden).numpy()).std(0).any():
        return None
    from sklearn.manifold import TSNE  # a second's import, which other kinds are spared

    tsne = TSNE(perplexity=min(30, len(pctr) / 4), init="random", max_iter=700, random_state=0)
    return tsne.fit_transform(vectors), pctr
