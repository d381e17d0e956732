"""A feature type or a model kind needs only the code that docs/architecture.md lists."""

import asyncio
import math

import numpy as np
import pytest
import torch

from sightrank.api import Candidate, ScoreRequest
from sightrank.arrays import sigmoid
from sightrank.errors import Invalid
from sightrank.features.types import TYPES, Feature
from sightrank_pipelines.predict import predict
from sightrank_pipelines.train import train
from sightrank_service.service import Service
from sightrank_training.ctr.models.base import CtrModel, with_one
from sightrank_training.ctr.models.embedders import EMBEDDERS, Embedder
from sightrank_training.ctr.models.fields import Fields
from tests.support.shop import read_rows
from tests.support.simulation import impressions, spec_for


class Bearing(Feature):
    """A compass point, such as `NE`, as an angle."""

    group, dtype, has_tokens = "bearings", np.float32, False
    POINTS = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")

    def encode(self, values, lookups):
        return [self.POINTS.index(value or "N") * math.pi / 4 for value in values]


class BearingEmbedder(Embedder):
    def __init__(self, sides, blocks, width, encoders):
        super().__init__(sides, blocks, width, encoders)
        self.block = blocks.add("bearing", 2)

    def forward(self, side, values, table, inputs):
        return torch.stack([values.sin(), values.cos()], 2) @ self.block.of(table)


class Biases(CtrModel):
    def ad_part(self, fields, ads):
        return {"ad_vector": torch.nn.functional.pad(fields.sum(1), (1, 0), value=1.0)}

    def request_part(self, fields, inputs):
        return {"vector": with_one(fields.sum(1))}


def test_a_new_type_and_a_new_kind_train_export_predict_and_serve(workspace, tmp_path, monkeypatch):
    monkeypatch.setitem(TYPES, "bearing", Bearing)
    monkeypatch.setitem(EMBEDDERS, "bearings", BearingEmbedder)
    monkeypatch.setattr(
        "sightrank_training.ctr.trainer.build_model", lambda *given: Biases(Fields(*given[:3], 1))
    )
    log, random = impressions(8_000), np.random.default_rng(1)
    log["wind"] = random.choice(["N", "E", "S", "W"], 8_000)
    log["click"] = (
        random.random(8_000) < sigmoid(np.select([log["wind"] == p for p in "NS"], [1, -1]))
    ).astype(int)
    spec = spec_for(tmp_path, log, features={"wind": {"side": "request", "type": "bearing"}}, train={})
    train(workspace, spec, warm_start=False, promote=True)

    def served(wind):
        request = ScoreRequest([Candidate(str(log["ad"][0]), 1)], str(log["user"][0]), {"wind": wind})
        return asyncio.run(engine.score(request)).results[0].pctr

    engine = Service(workspace).engine
    assert [served(wind) for wind in ("N", "NE", "S")] == pytest.approx([0.73, 0.67, 0.27], abs=0.06)
    predict(workspace, spec.data.log, tmp_path / "out.csv", None)
    assert float(read_rows(tmp_path / "out.csv")[0]["pctr"]) == pytest.approx(
        served(str(log["wind"][0])), abs=1e-6
    )
    with pytest.raises(Invalid, match=r"features\.wind"):
        served("up")
