"""Starts a new ad from the errors that the model makes on known ads that look or read like it.

The model is linear in a picture's or a sentence's vector, so it cannot tell that one ad is nearly another.
A Gaussian process over the ads' errors can. It is solved after a fit, and changes only new ads' biases.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sightrank.arrays import Array, sigmoid
from sightrank.evaluation import Predictions
from sightrank.spec import Spec
from sightrank_training.ctr.posterior import ID_BIAS_SCALE
from sightrank_training.tensors import Tensors

MAX_ADS = 8_192

_COMPONENTS = 128
_SHARPNESS = 4.0
_SHARED = 0.5  # of an ad's error; the rest is its own
_TYPICAL_VARIANCE = ID_BIAS_SCALE**2
_KEPT_PRECISION = 0.9
_ADS_AT_ONCE = 1_024


def appearances(spec: Spec, ads: Tensors) -> Tensor | None:
    """[A, D]: a unit vector for each reduced ad, or zeros if it has neither a picture nor a sentence."""
    parts = [*ads["ad_sentences"].unbind(1)] if "ad_sentences" in ads else []
    parts += [ads["picture_vectors"]] if "picture_vectors" in ads and spec.model.visual_vector else []
    return normalize(torch.cat([normalize(part[:, :_COMPONENTS]) for part in parts], 1)) if parts else None


def _likeness(vectors: Tensor, others: Tensor) -> Tensor:
    return (vectors @ others.T).sub_(1).mul_(_SHARPNESS).exp_()


class Lookalikes(NamedTuple):
    """Known ads' `vectors` [M, D], the model's `errors` on them in logits, and those errors' `precisions`."""

    vectors: Tensor
    errors: Tensor
    precisions: Tensor
    weights: Tensor

    @classmethod
    def of(cls, vectors: Tensor, as_new: Predictions, earlier: "Lookalikes | None") -> "Lookalikes":
        """`as_new` has rows that were scored without their ads' IDs. Its `ad` is an index into `vectors`."""
        distinct, places = vectors.unique(dim=0, return_inverse=True)
        errors, precisions = map(torch.from_numpy, _errors(as_new, places.numpy()[as_new.ad]))
        vectors, places = torch.cat([distinct, earlier.vectors if earlier else distinct[:0]]).unique(
            dim=0, return_inverse=True
        )
        if earlier:
            errors = torch.cat([errors, earlier.errors])
            precisions = torch.cat([precisions, _KEPT_PRECISION * earlier.precisions])
        errors, precisions = (places.bincount(each).float() for each in (errors * precisions, precisions))
        kept = precisions.argsort(descending=True, stable=True)[:MAX_ADS]
        return cls._solved(vectors[kept], errors[kept] / precisions[kept], precisions[kept])

    @classmethod
    def _solved(cls, vectors: Tensor, errors: Tensor, precisions: Tensor) -> "Lookalikes":
        trust = _trust(precisions.numpy()) ** 2
        variance = float(np.average((errors.square() - 1 / precisions).numpy(), weights=trust).clip(min=0))
        # An ad with neither picture nor sentence is like no other.
        shared = _SHARED * variance * vectors.any(1)
        covariance = _likeness(vectors, vectors).mul_(shared).mul_(vectors.any(1, keepdim=True))
        covariance.diagonal().copy_(variance + 1 / precisions)
        weights = torch.cholesky_solve(errors[:, None], torch.linalg.cholesky(covariance))[:, 0]
        return cls(vectors, errors, precisions, shared * weights)

    def biases(self, vectors: Tensor) -> Tensor:
        """[A]: what to add to new ads' logits. It takes a few known ads at a time, to bound its memory."""
        runs = zip(self.vectors.split(_ADS_AT_ONCE), self.weights.split(_ADS_AT_ONCE), strict=True)
        sums = torch.stack([_likeness(vectors, known) @ weights for known, weights in runs]).sum(0)
        return sums * vectors.square().sum(1)


def _trust(precisions: Array) -> Array:
    return 1 / (1 / precisions + _TYPICAL_VARIANCE)


def _errors(rows: Predictions, groups: Array) -> tuple[Array, Array]:
    """Each group's error in logits, less the groups' average, and its precision.

    It takes one Newton step from a shrunk estimate, which is finite for a group with no clicks.
    """
    pctr = rows.pctr.clip(1e-9, 1 - 1e-9)
    logits = np.log(pctr / (1 - pctr))
    shrunk = np.zeros(groups.max() + 1)
    for _ in range(8):
        rates = sigmoid(logits + shrunk[groups])
        slopes = np.bincount(groups, rows.weight * (rows.click - rates))
        precisions = np.bincount(groups, rows.weight * rates * (1 - rates))
        errors = shrunk + slopes / precisions
        shrunk += (errors * _trust(precisions) * _TYPICAL_VARIANCE - shrunk).clip(-1, 1)
    return errors - np.average(errors, weights=_trust(precisions)), precisions
