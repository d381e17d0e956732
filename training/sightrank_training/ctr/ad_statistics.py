"""What is known of an ad from its tokens' places in the table, rather than from their embeddings."""

import numpy as np
import torch
from torch import Tensor, nn

from sightrank.spec import Spec
from sightrank_training.ctr.data.layout import Layout, is_tokens
from sightrank_training.ctr.models.fields import Tensors


class AdStatistics(nn.Module):
    """Gives `ad_impressions` [A], 0 for a new ad, and `ad_crosses`: which common values each ad has."""

    impressions: Tensor
    crossed: Tensor

    def __init__(self, spec: Spec, layout: Layout, crosses: int) -> None:
        super().__init__()
        ids = layout.span(spec.data.ad_id)
        self.register_buffer(
            "impressions", torch.from_numpy(layout.counts[: ids.stop].copy()), persistent=False
        )
        values = [layout.span(name) for name in spec.names("ad") if name in layout.vocabularies] or [ids]
        rows = np.concatenate([np.arange(span.start + 1, span.stop) for span in values])
        common = rows[np.argsort(-layout.counts[rows], kind="stable")[:crosses]]
        self.register_buffer(
            "crossed", torch.from_numpy(np.pad(common, (0, crosses - len(common)), constant_values=-1))
        )

    def forward(self, ads: Tensors) -> Tensors:
        known = {"ad_impressions": self.impressions[ads["ad_categories"][:, 0].long()]}
        if len(self.crossed):
            tokens = torch.cat([rows.flatten(1) for name, rows in ads.items() if is_tokens(name)], 1)
            known["ad_crosses"] = (tokens[:, :, None] == self.crossed).float().sum(1).clamp(max=1)
        return known
