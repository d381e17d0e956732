"""An ad's impression count and wide crosses, looked up by token row."""

import numpy as np
import torch
from torch import Tensor, nn

from sightrank.spec import Spec
from sightrank_training.ctr.data.layout import Layout
from sightrank_training.tensors import Tensors


class AdStatistics(nn.Module):
    """Gives `ad_impressions` and `ad_is_new` [A], and `ad_crosses`: which common values each ad has."""

    impressions: Tensor
    crossed: Tensor

    def __init__(self, spec: Spec, layout: Layout, crosses: int) -> None:
        super().__init__()
        self._token_tensors = spec.token_tensors()
        ids = layout.span(spec.data.ad_id)
        impressions = torch.from_numpy(layout.counts[: ids.stop].copy())
        self.register_buffer("impressions", impressions, persistent=False)
        values = [layout.span(name) for name in spec.names("ad") if name in layout.vocabularies] or [ids]
        rows = np.concatenate([np.arange(span.start + 1, span.stop) for span in values])
        common = rows[np.argsort(-layout.counts[rows], kind="stable")[:crosses]]
        common = np.pad(common, (0, crosses - len(common)), constant_values=-1)
        self.register_buffer("crossed", torch.from_numpy(common))

    def forward(self, ads: Tensors) -> Tensors:
        impressions = self.impressions[ads["ad_categories"][:, 0].long()]
        statistics = {"ad_impressions": impressions, "ad_is_new": impressions == 0}
        if len(self.crossed):
            tokens = torch.cat([ads[name].flatten(1) for name in ads if name in self._token_tensors], 1)
            statistics["ad_crosses"] = (tokens[:, :, None] == self.crossed).float().sum(1).clamp(max=1)
        return statistics
