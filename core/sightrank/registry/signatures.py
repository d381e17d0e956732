"""A graph's typed signature, by which the service knows what to feed it and what it gives."""

from typing import Literal, get_args

import msgspec

from sightrank.arrays import Arrays
from sightrank.features.schema import Schema
from sightrank.graphs import Graph
from sightrank.storage.bundles import NewerBundle

Role = Literal[
    "features",
    "picture_vectors",
    "visual_ids",
    "embeddings",
    "ad_table",
    "item_embeddings",
    "candidate_rows",
    "request_rows",
    "recent_rows",
    "pair_counts",
    "pair_flags",
    "impression_times",
    "logits",
]
"""docs/architecture.md explains them. Only `features` and `ad_table` occur more than once in a graph."""

_FORMAT_1_NAMES = {
    "histories": "request_histories",
    "ad_picture": "picture_vectors",
    "ad_visual_ids": "visual_ids",
    "ad_traits": "item_embeddings",
    "candidates": "candidate_rows",
    "owners": "request_rows",
}


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """`role` is any text, since a newer trainer may add roles. `features` are a tensor's columns."""

    name: str
    role: str
    dtype: str
    shape: list[int | str]
    features: list[str] = []

    @property
    def key(self) -> str:
        """What callers call this tensor: its role if that is unique, and otherwise its name."""
        return self.name if self.role in ("features", "ad_table") else self.role


class Signature(msgspec.Struct, frozen=True):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @classmethod
    def of(cls, graph: Graph, schema: Schema, is_format_1: bool = False) -> "Signature":
        """Describes a graph that is being exported, or one from a bundle that stored no signatures."""
        tensors = schema.tensors()

        def describe(name: str, dtype: str, shape: list[int | str]) -> TensorSpec:
            current = _FORMAT_1_NAMES.get(name, name) if is_format_1 else name
            role = "features" if current in tensors else current if current in get_args(Role) else "ad_table"
            return TensorSpec(name, role, dtype, shape, tensors.get(current, []))

        return cls(*([describe(*tensor) for tensor in side] for side in graph.tensors()))


class SignedGraph:
    """A model's graph, run by its signature. Outputs with a role that this version lacks are not computed."""

    def __init__(self, graph: Graph, signature: Signature, schema: Schema) -> None:
        for tensor in signature.inputs:
            if tensor.role not in get_args(Role) or not schema.inputs.keys() >= set(tensor.features):
                raise NewerBundle(f"this version cannot give the model its {tensor.name}; upgrade Sightrank")
        self.features = {tensor.name: tensor.features for tensor in signature.inputs if tensor.features}
        self.roles = {tensor.role for tensor in signature.inputs}
        self._graph = graph
        self._inputs = {tensor.name: tensor.key for tensor in signature.inputs}
        outputs = [tensor for tensor in signature.outputs if tensor.role in get_args(Role)]
        self._output_names, self._output_keys = [t.name for t in outputs], [t.key for t in outputs]

    def run(self, arrays: Arrays) -> Arrays:
        """Takes the inputs from `arrays`, which may hold more. Both go by `TensorSpec.key`."""
        inputs = {name: arrays[key] for name, key in self._inputs.items()}
        return dict(zip(self._output_keys, self._graph.run(inputs, self._output_names), strict=True))
