"""USM as Niu et al. write it: U is built in full, and then multiplied by a layer's weights."""

from itertools import combinations

import torch
from torch import nn

KERNELS = {
    2: [[1, 1], [1, -1]],
    3: [[-1, 1, 1], [1, -1, 1], [1, 1, -1], [1, 1, 1]],
    4: [[-1, 1, 1, 1], [1, -1, 1, 1], [1, 1, -1, 1], [1, 1, 1, -1]],
}
WINDOWS_AND_STRIDES = [(3, 1), (7, 3), (13, 6)]


class UsmAsWritten(nn.Module):
    """Field vectors `[N, F, D]`, the request's first, to `[N, H]`. It shares the folded module's weights."""

    def __init__(self, folded, request_fields, ad_fields, rank):
        super().__init__()
        self.weight, self.gain = folded.weight, folded.gain
        fields = request_fields + ad_fields
        self.groups = [
            group
            for size in range(2, rank + 1)
            for group in combinations(range(fields), size)
            if fields <= 5 or min(group) < request_fields <= max(group)
        ]

    def features(self, vectors):
        """U, `[N, channels × P]`."""
        signed, products = [], []
        for group in self.groups:
            members = vectors[:, list(group)]
            signed.append(vectors.new_tensor(KERNELS[len(group)]) @ members)
            products.append(members.prod(1, keepdim=True))
        channels = torch.cat(signed + products, 1)
        pooled = [
            nn.functional.avg_pool1d(channels, window, stride)
            for window, stride in WINDOWS_AND_STRIDES
            if window <= channels.shape[2]
        ]
        return torch.cat(pooled, 2).flatten(1)

    def forward(self, vectors):
        return self.features(vectors) @ (self.weight * self.gain).flatten(0, 1)
