"""What every CTR model is made of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from sightrank_training.ctr.models.fields import Fields
from sightrank_training.tensors import Tensors

Part = Literal["pairs", "tower"]


@dataclass(frozen=True)
class Recipe:
    """How a model is best trained. `prior` scales the prior's pull; a dropout is the share of IDs hidden."""

    table_rate: float = 0.05
    layer_rate: float = 0.003
    decay: float = 2.0
    prior: float = 1.0
    ad_dropout: float = 0.25
    user_dropout: float = 0.0


class CtrModel(nn.Module, ABC):
    """Takes the embedding table as an input, so training can pass a batch's rows and scorers share it."""

    paired = False
    """Whether to score a small log's rows both with the ad's ID and without, which beats random dropout."""
    crosses = 0
    """How many of the commonest ad values the model crosses with the request, through `ad_crosses`."""
    parts: tuple[Part, ...] = ()
    """The optional parts that it has."""
    recipe = Recipe()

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
    def request_part(self, fields: Tensor, inputs: Tensors) -> Tensors:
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

    def with_bias(self, tables: Tensors, bias: Tensor) -> Tensors:
        """The ad tables, with each ad's `bias` [A, 1] added to its logits."""
        vectors = tables["ad_vector"]
        return tables | {"ad_vector": vectors + nn.functional.pad(bias, (vectors.shape[1] - 1, 0))}

    def extra_loss(self, request: Tensors, ad_tables: Tensors, inputs: Tensors) -> Tensor | float:
        """What training adds to a batch's summed log loss."""
        return 0.0

    def ad_tables(self, ads: Tensors, table: Tensor) -> Tensors:
        fields = self.fields.ad(ads, table)
        return self.ad_part(fields, ads) | self.fields.shared_tables(fields, ads)

    def logits(self, request: Tensors, ads: Tensors, inputs: Tensors, table: Tensor) -> Tensor:
        return self.join(request, ads, self.fields.candidate(inputs, ads, table))

    def forward(self, inputs: Tensors, ad_tables: Tensors, table: Tensor) -> tuple[Tensor, Tensors]:
        """The logits of the ads at `candidate_rows`, and the request part's outputs.

        `request_rows`, if given, is each candidate's request.
        """
        with_items = inputs | ad_tables
        request = self.request_part(self.fields.request(with_items, table), with_items)
        if "request_rows" in inputs:
            request = {name: part.index_select(0, inputs["request_rows"]) for name, part in request.items()}
        rows = inputs["candidate_rows"]
        ads = {name: t.index_select(0, rows) for name, t in ad_tables.items() if name != "item_embeddings"}
        return self.logits(request, ads, inputs, table), request

    def score(self, inputs: Tensors, ad_tables: Tensors, table: Tensor) -> Tensor:
        return self.forward(inputs, ad_tables, table)[0]


def with_one(vectors: Tensor) -> Tensor:
    return nn.functional.pad(vectors, (0, 1), value=1.0)


def is_single(request: Tensor) -> bool:
    """Whether there is always one request. While exporting, a length that may vary is not an `int`."""
    return isinstance(rows := request.shape[0], int) and rows == 1


def mlp(sizes: list[int]) -> nn.Sequential:
    """The layers after the first, which the caller computes as a sum over the sides."""
    layers = [(nn.ReLU(), nn.Linear(inputs, outputs)) for inputs, outputs in pairwise(sizes)]
    return nn.Sequential(*(module for layer in layers for module in layer))
