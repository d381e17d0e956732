"""A model bundle, loaded: its feature map and its graphs."""

from collections.abc import Callable, Sequence

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.features.ads import encode_ads
from sightrank.features.feature_map import FeatureMap
from sightrank.features.pairs import recent_rows
from sightrank.registry.model_card import AD_GRAPH, EMBEDDINGS, REQUEST_GRAPH, ROWS_GRAPH, ModelCard
from sightrank.registry.positions import PositionEffects
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.correction.cohorts import picture_number
from sightrank_service.scoring.ad_tables import AdTables


class Model:
    def __init__(self, workspace: Workspace, model_id: str, pause: Callable[[], None] = lambda: None) -> None:
        bundle = workspace.bundles.open(model_id)
        self.id, self.card = model_id, ModelCard.of(bundle.manifest)
        graphs = (self.card.graph(bundle, name) for name in (AD_GRAPH, ROWS_GRAPH, REQUEST_GRAPH))
        self._ad_graph, self._rows_graph, self._request_graph = graphs
        tensors = self._ad_graph.features | self._rows_graph.features
        self.feature_map = FeatureMap(self.card.schema, self.card.vocabularies(bundle, pause=pause), tensors)
        ad_id, of_ads = self.card.schema.data.ad_id, self.feature_map.tensors["ad"]
        self._id_tensor = next(name for name, features in of_ads.items() if features[0].name == ad_id)
        self.positions = PositionEffects(self.card.position_effects(bundle))
        self._pairs, self._priors = self.card.pairs(bundle), self.card.ad_priors(bundle)
        if self._pairs:
            self._pairs.find(self._pairs.keys[:1])  # builds its directory before the first request
        self.has_parts = bool(self.card.details.parts)
        self.needs_times = "impression_times" in self._rows_graph.roles
        self._encodings = workspace.encodings
        # The table is memory-mapped, so all three graphs and every worker on the host share one copy.
        self._embeddings = {"embeddings": np.asarray(np.load(bundle.path(EMBEDDINGS), mmap_mode="r"))}

    def score_rows(self, inputs: Arrays) -> Array:
        """Logits for the candidates of many requests. `request_rows` gives each candidate's request."""
        return self._rows_graph.run(inputs | self._embeddings)["logits"]

    def score_request(self, inputs: Arrays) -> Array:
        """Logits for the candidates of one request."""
        return self._request_graph.run(inputs | self._embeddings)["logits"]

    def ad_parts(self, ads: Sequence[Ad]) -> Arrays:
        """The ads' precomputed rows, as the tables that the scoring graphs and the live correction take."""
        inputs = self.ad_inputs(ads)
        tokens, pictures = inputs[self._id_tensor][:, 0], [picture_number(ad.image_sha256) for ad in ads]
        tables = {"ad_strengths": self._priors.strengths(tokens), "ad_pictures": np.array(pictures, np.int64)}
        return self.tables_of(inputs) | tables

    def ad_inputs(self, ads: Sequence[Ad]) -> Arrays:
        return encode_ads(self.feature_map, self.card.encoders, ads, self._encodings)

    def tables_of(self, ad_inputs: Arrays) -> Arrays:
        """The tables that the scoring graphs take, with a row for each row of `ad_inputs`."""
        tokens = {"ad_tokens": ad_inputs[self._id_tensor][:, 0]} if self.has_parts else {}
        return self._ad_graph.run(ad_inputs | self._embeddings) | tokens

    def derived(
        self, request: Arrays, request_rows: Array, ads: Array, tokens: Array, loaded: Arrays
    ) -> tuple[Arrays, Arrays]:
        """The inputs that the optional parts derive from the others: the requests', and the candidates'.

        `ads` are the candidates' rows in the `loaded` ad tables, and `tokens` their `ad_tokens`.
        """
        histories = request.get("request_histories")
        recent = {} if histories is None else {"recent_rows": recent_rows(histories)}
        if not (pairs := self._pairs):
            return recent, {}
        values = pairs.values(request | recent, loaded["ad_tokens"]).take(request_rows, 0, mode="clip")
        counts = pairs.counts.take(pairs.find(pairs.keys_of(values, tokens)), 0)
        return recent, {"pair_counts": counts, "pair_flags": pairs.flags(request | recent, ads, request_rows)}

    def new_ad_tables(self, expected_ads: int) -> AdTables:
        return AdTables(self.ad_parts([Ad("")]), expected_ads)
