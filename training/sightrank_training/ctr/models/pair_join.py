"""The part of the default model that remembers: a small MLP over a candidate's pair counts."""

import torch
from torch import Tensor, nn

from sightrank_training.ctr.models.base import mlp
from sightrank_training.ctr.models.feature_axes import FeatureAxis
from sightrank_training.tensors import Tensors

_WIDTH = 32


def pair_features(inputs: Tensors) -> Tensor:
    """[N, 3S + F]: each pair's non-clicks, its clicks, and its clicks against the ad's own rate."""
    others, clicks = inputs["pair_counts"].unbind(2)
    shown = others + clicks
    expected, log_clicks = shown * (clicks[:, :1] / (shown[:, :1] + 1)), clicks.log1p()
    surprise = log_clicks - expected.log1p()
    return torch.cat([0.3 * others.log1p(), 0.3 * log_clicks, 2 * surprise, 2 * inputs["pair_flags"]], 1)


class PairJoin(nn.Module):
    """It also sees the logit so far and both sides' vectors, and starts by adding nothing."""

    def __init__(self, pairs: list[str], flags: list[str], width: int) -> None:
        super().__init__()
        columns = [f"{kind} {pair}" for kind in ("others", "clicks", "surprise") for pair in pairs] + flags
        self.feature_axes = {"from_pairs.weight": FeatureAxis(columns)}
        self.from_pairs, self.from_logit = nn.Linear(len(columns), _WIDTH), nn.Linear(1, _WIDTH, False)
        self.from_request, self.from_ad = (nn.Linear(width + 1, _WIDTH, False) for _ in range(2))
        self.layers = mlp([_WIDTH, _WIDTH, 1])
        nn.init.normal_(self.from_logit.weight, std=0.1)
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, logits: Tensor, request: Tensors, ads: Tensors, inputs: Tensors) -> Tensor:
        hidden = self.from_pairs(pair_features(inputs)) + self.from_logit(logits[:, None])
        added: Tensor = self.layers(hidden + request["hidden"] + ads["ad_hidden"]).flatten()
        return logits + added
