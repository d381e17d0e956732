"""A model bundle, loaded: its feature map and its graphs."""

from collections.abc import Callable, Sequence

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.features.ads import encode_ads
from sightrank.graphs import Graph
from sightrank.registry.model_card import AD_GRAPH, EMBEDDINGS, REQUEST_GRAPH, ROWS_GRAPH, ModelCard
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace
from sightrank_service.scoring.ad_tables import AdTables


class Model:
    def __init__(self, workspace: Workspace, model_id: str, pause: Callable[[], None] = lambda: None) -> None:
        bundle = workspace.bundles.open(model_id)
        self.id = model_id
        self.card = ModelCard.of(model_id, bundle.manifest.created, bundle.details)
        self.feature_map = self.card.feature_map(bundle, pause)
        self._encodings = workspace.encodings
        # Mapped, not read: all three graphs, and every worker on the host, share one copy.
        self._embeddings = {"embeddings": np.asarray(np.load(bundle.path(EMBEDDINGS), mmap_mode="r"))}
        paths = map(bundle.path, (AD_GRAPH, ROWS_GRAPH, REQUEST_GRAPH))
        self._ad_graph, self._rows_graph, self._request_graph = map(Graph, paths)

    def score_rows(self, inputs: Arrays) -> Array:
        """Logits for the candidates of many requests; `owners` says whose each one is."""
        return self._rows_graph.run(inputs | self._embeddings)[0]

    def score_request(self, inputs: Arrays) -> Array:
        """Logits for the candidates of one request."""
        return self._request_graph.run(inputs | self._embeddings)[0]

    def ad_parts(self, ads: Sequence[Ad]) -> Arrays:
        """The ads' precomputed rows, as the tables that the scoring graphs take."""
        inputs = encode_ads(self.feature_map, self.card.encoders, ads, self._encodings)
        return dict(zip(self._ad_graph.outputs, self._ad_graph.run(inputs | self._embeddings), strict=True))

    def new_ad_tables(self, expected_ads: int) -> AdTables:
        return AdTables(self.ad_parts([Ad("")]), expected_ads)
