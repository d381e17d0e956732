"""The Unstructured Semantic Model (Niu et al.), followed by a linear layer, in folded form.

As written, every combination of fields goes through fixed kernels and average pooling to make U, of
11,600 numbers at the paper's size. All of that is linear, so the layer's weights can be multiplied
through it instead. What is left is one [D, H] matrix for each field and each product of fields, and
those split by side. The weights keep the paper's shape, and are folded afresh at every step.
"""

from functools import reduce
from itertools import combinations
from operator import mul

import torch
from torch import Tensor, nn

from sightrank_training.ctr.models.base import is_single
from sightrank_training.tensors import Tensors

Term = tuple[int, ...]

SIGNED_KERNELS: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 1), (1, -1)],
    3: [(-1, 1, 1), (1, -1, 1), (1, 1, -1), (1, 1, 1)],
    4: [(-1, 1, 1, 1), (1, -1, 1, 1), (1, 1, -1, 1), (1, 1, 1, -1)],
}
POOLS = ((3, 1), (7, 3), (13, 6))
"""Windows and strides."""
_ALL_COMBINATIONS_UP_TO = 5
# Embeddings are well under 1, so their sums would drown their products, which are all that U adds to an MLP.
# Each channel therefore has a fixed gain, which changes how fast its weights learn and nothing else.
_SIGNED_GAIN = 0.3


def field_combinations(request_fields: int, ad_fields: int, rank: int) -> list[Term]:
    """Request fields are numbered first. Past five fields, only those that mix the sides (Eq. 6)."""
    fields = request_fields + ad_fields
    every = [term for size in range(2, rank + 1) for term in combinations(range(fields), size)]
    if fields <= _ALL_COMBINATIONS_UP_TO:
        return every
    return [term for term in every if term[0] < request_fields <= term[-1]]


def _pooling_matrix(width: int) -> Tensor:
    """[P, D]."""
    unit = torch.eye(width)[None]
    return torch.cat([nn.functional.avg_pool1d(unit, *pool)[0].T for pool in POOLS if pool[0] <= width])


class Usm(nn.Module):
    pooling: Tensor
    signs: Tensor
    gain: Tensor

    def __init__(
        self, request_fields: list[int], ad_fields: list[int], rank: int, width: int, outputs: int
    ) -> None:
        """The fields are given by their places among their side's."""
        super().__init__()
        self._fields = [*request_fields, *ad_fields]
        self._first_ad = first_ad = len(request_fields)
        products = field_combinations(first_ad, len(ad_fields), rank)
        kernels = [(term, kernel) for term in products for kernel in SIGNED_KERNELS[len(term)]]
        self._channels = [*kernels, *((term, ()) for term in products)]
        signs = torch.zeros(len(self._fields), len(kernels))
        for channel, (term, kernel) in enumerate(kernels):
            signs[list(term), channel] = torch.tensor(kernel, dtype=signs.dtype)
        self.register_buffer("signs", signs, persistent=False)
        gains = [_SIGNED_GAIN] * len(kernels) + [2.0 ** (len(term) + 1) for term in products]
        # The division keeps the layer's output, and its step size, the same for any number of channels.
        self.register_buffer("gain", torch.tensor(gains)[:, None, None] / len(gains) ** 0.5)
        self.register_buffer("pooling", _pooling_matrix(width), persistent=False)
        shape = (len(kernels) + len(products), len(self.pooling), outputs)
        self.weight = nn.Parameter(torch.randn(shape) * len(self.pooling) ** -0.5 / 2)
        """[channels, P, H]: the signed kernels' channels, and then the products'."""

        self._terms = [(field,) for field in range(len(self._fields))] + products
        halves = {
            term: (tuple(f for f in term if f < first_ad), tuple(f for f in term if f >= first_ad))
            for term in self._terms
        }
        self._request_only = [term for term, (_, ad) in halves.items() if not ad]
        self._ad_only = [term for term, (request, _) in halves.items() if not request]
        self._partners: dict[Term, list[Term]] = {}
        """For each product of ad fields, the products of request fields that multiply it."""
        for request, ad in halves.values():
            if request and ad:
                self._partners.setdefault(ad, []).append(request)

    def channels(self, request_names: list[str], ad_names: list[str]) -> list[str]:
        """A name for each of the weight's channels, given the names of each side's fields."""
        names = [(ad_names if n >= self._first_ad else request_names)[f] for n, f in enumerate(self._fields)]
        return [f"{[names[field] for field in term]} {kernel}" for term, kernel in self._channels]

    def _folded(self, terms: list[Term]) -> Tensor:
        """[terms, D, H]."""
        signed, weight = self.signs.shape[1], self.weight * self.gain
        by_field = (self.signs @ weight[:signed].flatten(1)).unflatten(1, weight.shape[1:])
        chosen = torch.cat([by_field, weight[signed:]])[[self._terms.index(term) for term in terms]]
        return torch.matmul(self.pooling.T, chosen)

    def _products(self, fields: Tensor, terms: list[Term]) -> Tensor:
        """[rows, terms, D]."""
        vectors = fields.unbind(1)
        return torch.stack([reduce(mul, (vectors[self._fields[f]] for f in term)) for term in terms], 1)

    def _one_sided(self, fields: Tensor, terms: list[Term]) -> Tensor | float:
        return self._products(fields, terms).flatten(1) @ self._folded(terms).flatten(0, 1) if terms else 0.0

    def ad_part(self, fields: Tensor) -> tuple[Tensor | float, Tensors]:
        """The terms with only ad fields, [A, H], and the vectors that the join needs."""
        stored = {"ad_usm": self._products(fields, list(self._partners)).flatten(1)} if self._partners else {}
        return self._one_sided(fields, self._ad_only), stored

    def request_part(self, fields: Tensor) -> tuple[Tensor | float, Tensors]:
        partners = enumerate(self._partners.values())
        factors = {f"usm_{index}": self._products(fields, terms) for index, terms in partners}
        return self._one_sided(fields, self._request_only), factors

    def join(self, request: Tensors, ads: Tensors, hidden: Tensor) -> Tensor:
        """Adds the mixed terms to `hidden`, [N, H]."""
        if not self._partners:
            return hidden
        factors = [request[f"usm_{index}"] for index in range(len(self._partners))]
        mixed = [term + ad for ad, terms in self._partners.items() for term in terms]
        matrices = self._folded(mixed)
        if is_single(factors[0]):
            # For one request the terms are linear in the stored vectors: build that one matrix.
            # A batched matrix product builds it over twice as fast as multiplying and summing does.
            groups = matrices.split([len(terms) for terms in self._partners.values()])
            pairs = zip(factors, groups, strict=True)
            rows = [factor.permute(2, 0, 1) @ group.transpose(0, 1) for factor, group in pairs]
            return torch.addmm(hidden, ads["ad_usm"], torch.cat(rows).flatten(1))
        vectors = ads["ad_usm"].unflatten(1, (len(factors), -1)).split(1, dim=1)
        products = torch.cat([factor * vector for factor, vector in zip(factors, vectors, strict=True)], 1)
        return torch.addmm(hidden, products.flatten(1), matrices.flatten(0, 1))
