"""Gives the peers our model: its graph, its vocabularies and every ad's precomputed rows."""

import json
import shutil

import numpy as np
import torch

from benchmarks.peers.as_written import UnfoldedUsm
from benchmarks.peers.ranker import open_graph
from sightrank.features.ads import encode_ads
from sightrank.features.feature_map import FeatureMap
from sightrank.parallel import batched
from sightrank.registry.model_card import REQUEST_GRAPH, model_card
from sightrank.storage.ads import Ad
from sightrank_export.ctr import AdPart, Scoring
from sightrank_export.graphs import export_graph
from sightrank_training.ctr.checkpoint import load_learner
from sightrank_training.tensors import tensors


def hand_over(deployment, as_written):
    workspace = deployment.workspace()
    card, folder = model_card(workspace), deployment.folder / "peers"
    folder.mkdir(exist_ok=True)
    bundle, learner = workspace.bundles.open(card.id), load_learner(workspace, card)
    feature_map = FeatureMap(card.schema, card.vocabularies(bundle), card.schema.tensors())
    ads = [Ad(""), *workspace.ads.existing()]
    encoded = [
        tensors(encode_ads(feature_map, card.encoders, some, workspace.encodings)) for some in batched(ads)
    ]
    lookups = {
        "ads": {ad.ad_id: row for row, ad in enumerate(ads)},
        "vocabularies": {name: vocabulary.rows for name, vocabulary in feature_map.vocabularies.items()},
        "unknown": card.details.unknown_rows,
    }
    (folder / "lookups.json").write_text(json.dumps(lookups))

    for path in bundle.path(REQUEST_GRAPH).parent.glob(f"{REQUEST_GRAPH}*"):
        shutil.copy(path, folder)
    _save_tables(learner, encoded, folder / "request.npz")
    if as_written:
        learner.model.usm = UnfoldedUsm(learner.model.usm)
        inputs = _save_tables(learner, encoded, folder / "as_written.npz") | {
            "request_categories": torch.zeros(1, 1, dtype=torch.int32),
            "request_lists": torch.ones(1, 3, 10, dtype=torch.int32),
            "candidate_rows": torch.arange(5),
        }
        dynamic = {"request_lists": {2: "length"}, "candidate_rows": {0: "candidates"}}
        export_graph(
            Scoring(learner, ["ad_vector", "ad_usm", "ad_hidden"]),
            inputs,
            dynamic,
            ["logits"],
            folder / "as_written.onnx",
        )
    return folder


@torch.no_grad()
def _save_tables(learner, encoded, path):
    embeddings, ad_part = {"embeddings": learner.posterior.means()}, AdPart(learner).eval()
    parts = [ad_part(ads | embeddings) for ads in encoded]
    tables = {name: torch.cat([part[name] for part in parts]) for name in parts[0]} | embeddings
    np.savez(path, **{name: table.numpy() for name, table in tables.items()})
    return tables


class _Product(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs["rows"])


def matrix_product(folder, size=512):
    """One square product with constant weights in ONNX Runtime, and its operations: what this core can do."""
    rows = torch.randn(size, size)
    export_graph(_Product(size, size, bias=False), {"rows": rows}, {}, ["product"], folder / "product.onnx")
    session = open_graph(folder / "product.onnx")
    return lambda: session.run(None, {"rows": rows.numpy()}), 2 * size**3
