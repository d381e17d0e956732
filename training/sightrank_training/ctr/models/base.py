"""What every CTR model is made of."""

from abc import ABC, abstractmethod
from itertools import pairwise

from torch import Tensor, nn

from sightrank.registry.model_card import TRAITS
from sightrank_training.ctr.models.fields import Fields, Tensors


class CtrModel(nn.Module, ABC):
    """The embedding table is an input, so training can pass only a batch's rows, and scorers share it."""

    paired = False
    """Whether the join is cheap enough to score each row of a small log twice: as an old ad's and as new."""
    crosses = 0
    """How many ad values this model wants to be told of, in `ad_crosses`."""

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self.fields = fields

    @abstractmethod
    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        """Runs once for each ad, and gives its stored tables, whose names start with `ad_`.

        Each table costs a cache miss for each candidate, so whatever is linear shares one: `ad_vector`,
        whose last column is the ad's bias. Its product with the request's `vector` is part of the logit.
        """

    @abstractmethod
    def request_part(self, fields: Tensor) -> Tensors:
        """Runs once for each request. The last column of its `vector` is 1."""

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        """Logits, [N]. The request's tensors have one row for each candidate, or one for all."""
        return self.dot(request["vector"], ads["ad_vector"])

    def dot(self, vectors: Tensor, others: Tensor) -> Tensor:
        """Row by row, or one row with all.

        Serving sums in double precision. In single, the rounding depends on a row's place in memory, so
        two equal ads would not tie.
        """
        if not self.training:
            vectors, others = vectors.double(), others.double()
        return ((others @ vectors.T).flatten() if is_single(vectors) else (vectors * others).sum(1)).float()

    def first_stage(self) -> "CtrModel | None":
        """A model that pre-trains this one's embeddings."""
        return None

    def ad_tables(self, ads: Tensors, table: Tensor) -> Tensors:
        fields = self.fields.ad(ads, table)
        return self.ad_part(fields, ads) | self.fields.traits(fields)

    def score(self, inputs: Tensors, ad_tables: Tensors, table: Tensor) -> Tensor:
        """`candidates` are rows of the ad tables; `owners`, if given, says whose request each belongs to."""
        request = self.request_part(self.fields.request(inputs | ad_tables, table))
        if "owners" in inputs:
            request = {name: part.index_select(0, inputs["owners"]) for name, part in request.items()}
        ads = {
            name: rows.index_select(0, inputs["candidates"])
            for name, rows in ad_tables.items()
            if name != TRAITS
        }
        return self.join(request, ads, self.fields.candidate(inputs, table))


def with_one(vectors: Tensor) -> Tensor:
    return nn.functional.pad(vectors, (0, 1), value=1.0)


def is_single(request: Tensor) -> bool:
    """While exporting, a length that may vary is not an `int`."""
    return isinstance(rows := request.shape[0], int) and rows == 1


def mlp(sizes: list[int]) -> nn.Sequential:
    """From the pre-activations of a first layer of `sizes[0]` units, which its caller splits by side."""
    layers = [(nn.ReLU(), nn.Linear(inputs, outputs)) for inputs, outputs in pairwise(sizes)]
    return nn.Sequential(*(module for layer in layers for module in layer))
