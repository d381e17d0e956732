"""The same rows give the same pCTR through torch, `predict` and HTTP."""

import subprocess
import sys

import numpy as np
import pytest

from sightrank.registry.model_card import model_card
from sightrank.registry.promotion import promote
from sightrank.spec import load_spec
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.checkpoint import load_learner
from sightrank_training.ctr.predicting import score
from tests.support.processes import run
from tests.support.shop import read_rows, request_for, write_rows


def through_torch(shop, model, log):
    workspace = shop.workspace()
    card = model_card(workspace, model)
    with load_training_data(workspace, load_spec(shop.spec, [f"data.log={log}"])) as training_data:
        learner, ads = (
            load_learner(workspace, card),
            training_data.dataset.encoded_ads(card.encoders, workspace.encodings),
        )
        return score(learner, Batcher(learner, training_data.dataset, ads), training_data.rows).rows.pctr


@pytest.mark.parametrize("which", ["live", "other"])
def test_torch_predict_and_http_agree(shop, serve, tmp_path, which):
    model, rows = getattr(shop, which), read_rows(shop.spec.parent / "clicks.csv")[::150]
    rows[1] |= {"ad_id": "unknown", "user_id": "stranger"}
    rows[2] |= {"clicked_ads": "unknown|ad1", "interests": "unseen", "query": "UNSEEN 東京", "match": ""}
    log = write_rows(tmp_path / "log.csv", rows)
    expected = through_torch(shop, model, log)

    run(shop.folder, "predict", log, "--out", tmp_path / "out.csv", "--model", model, PYTHONHASHSEED=1)
    predicted = read_rows(tmp_path / "out.csv")
    np.testing.assert_allclose([float(row.pop("pctr")) for row in predicted], expected, atol=1e-5, rtol=0)
    assert predicted == rows

    promote(shop.workspace(), model)
    server = serve(shop, "--role", "score", PYTHONHASHSEED=2)
    for count in (3, 16, 203):
        strangers = [f"stranger{number}" for number in range(count)]
        assert [result["ad_id"] for result in server.score(strangers)["results"]] == strangers
    for padding in (0, 40):  # small requests and large ones take different graphs
        served = []
        for row in rows:
            body = request_for(row)
            body["candidates"] += [{"ad_id": "ad0", "bid": 0}] * padding
            served.append(server.http.post("/v1/score", json=body).json()["results"][0]["pctr"])
        np.testing.assert_allclose(served, expected, atol=1e-5, rtol=0)


def test_what_a_row_says_of_its_ad_wins_over_the_catalogue(shop, serve, tmp_path):
    row = read_rows(shop.spec.parent / "clicks.csv")[-1]
    log = write_rows(
        tmp_path / "log.csv", [row | {"price": "", "slogan": ""}, row | {"price": 89, "slogan": "red"}]
    )
    run(shop.folder, "predict", log, "--out", tmp_path / "out.csv")
    server = serve(shop)
    served = [server.http.post("/v1/score", json=request_for(row)).json()["results"][0]["pctr"]]
    features = server.http.get(f"/v1/ads/{row['ad_id']}").json()["features"] | {"price": 89, "slogan": "red"}
    server.upload(row["ad_id"], (shop.spec.parent / f"pictures/{row['ad_id']}.png").read_bytes(), features)
    served.append(server.http.post("/v1/score", json=request_for(row)).json()["results"][0]["pctr"])
    assert row["ad_id"] not in row["clicked_ads"].split("|") and served[0] != served[1]
    assert [float(out["pctr"]) for out in read_rows(tmp_path / "out.csv")] == pytest.approx(served, abs=1e-6)


def test_the_service_never_imports_torch():
    program = "import sys, sightrank_cli.main, sightrank_service.http.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
