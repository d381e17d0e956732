"""What every CTR model is made of."""

from abc import ABC, abstractmethod
from itertools import pairwise

from torch import Tensor, nn

from sightrank_training.ctr.models.fields import Fields
from sightrank_training.tensors import Tensors


class CtrModel(nn.Module, ABC):
    """Takes the embedding table as an input, so training can pass a batch's rows and scorers share it."""

    paired = False
    """Whether to score a small log's rows both with the ad's ID and without, which beats random dropout."""
    crosses = 0
    """How many of the commonest ad values the model crosses with the request, through `ad_crosses`."""

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self.fields = fields

    @abstractmethod
    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        """Runs once for each ad, and gives the tables that scorers store.

        Each table costs a cache miss for each candidate, so every linear term shares one, `ad_vector`. Its
        last column is the ad's bias, and its product with the request's `vector` is part of the logit.
        """

    @abstractmethod
    def request_part(self, fields: Tensor) -> Tensors:
        """Runs once for each request. The last column of its `vector` is 1."""

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        """Logits, [N]. The request's tensors have one row for each candidate, or one for all."""
        return self.dot(request["vector"], ads["ad_vector"])

    def dot(self, vectors: Tensor, others: Tensor) -> Tensor:
        """The dot product of each row with its partner, or of one row with every other.

        Serving sums in double precision. In single precision the rounding depends on a row's address, so two
        equal ads would not tie.
        """
        if not self.training:
            vectors, others = vectors.double(), others.double()
        return ((others @ vectors.T).flatten() if is_single(vectors) else (vectors * others).sum(1)).float()

    def first_stage(self) -> "CtrModel | None":
        """A model that pre-trains this one's embeddings."""
        return None

    def ad_tables(self, ads: Tensors, table: Tensor) -> Tensors:
        fields = self.fields.ad(ads, table)
        return self.ad_part(fields, ads) | self.fields.item_embeddings(fields)

    def score(self, inputs: Tensors, ad_tables: Tensors, table: Tensor) -> Tensor:
        """Logits for the ads at `candidate_rows`. `request_rows`, if given, is each candidate's request."""
        request = self.request_part(self.fields.request(inputs | ad_tables, table))
        if "request_rows" in inputs:
            request = {name: part.index_select(0, inputs["request_rows"]) for name, part in request.items()}
        rows = inputs["candidate_rows"]
        ads = {name: t.index_select(0, rows) for name, t in ad_tables.items() if name != "item_embeddings"}
        return self.join(request, ads, self.fields.candidate(inputs, table))


def with_one(vectors: Tensor) -> Tensor:
    return nn.functional.pad(vectors, (0, 1), value=1.0)


def is_single(request: Tensor) -> bool:
    """Whether there is always one request. While exporting, a length that may vary is not an `int`."""
    return isinstance(rows := request.shape[0], int) and rows == 1


def mlp(sizes: list[int]) -> nn.Sequential:
    """The layers after the first, which the caller computes as a sum over the sides."""
    layers = [(nn.ReLU(), nn.Linear(inputs, outputs)) for inputs, outputs in pairwise(sizes)]
    return nn.Sequential(*(module for layer in layers for module in layer))
