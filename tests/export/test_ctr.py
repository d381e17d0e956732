import numpy as np
import pytest

from sightrank.api import Candidate, ScoreRequest
from sightrank.graphs import Graph
from sightrank.registry.model_card import model_card
from sightrank.spec import load_spec
from sightrank_export.graphs import ExportFailed
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.predict import predict
from sightrank_pipelines.train import train
from sightrank_pipelines.training_data import load_training_data
from sightrank_service.service import Service
from sightrank_training.ctr.checkpoint import load_learner
from tests.support.explanations import assert_explains
from tests.support.shop import read_rows, write_rows
from tests.support.simulation import impressions, predictions, spec_for

BRIEFLY = ["train.epochs=1", "train.batch_size=512"]


def served_as_torch_would(workspace, spec, model_id):
    """Export has checked the graphs at every size; this follows the whole log through the serving engine."""
    predict(workspace, spec.data.log, out := workspace.folder / "out.csv", model_id)
    served = np.array([float(row["pctr"]) for row in read_rows(out)])
    learner = load_learner(workspace, model_card(workspace, model_id))
    with load_training_data(workspace, spec) as training_data:
        expected = predictions(learner, training_data.trainer(learner.spec), training_data.rows).pctr
    np.testing.assert_allclose(served, expected, atol=1e-5)
    return served


@pytest.mark.parametrize("which", ["live", "other"])
def test_the_default_kind_and_usm_are_served_as_torch_scores_them(shop, which):
    assert served_as_torch_would(shop.workspace(), load_spec(shop.spec), getattr(shop, which)).std() > 0.02


@pytest.mark.parametrize(
    "settings",
    [
        ["model.kind=two_tower", "model.visual_tables=free", "model.visual_vector=false"],
        ["model.kind=lr"],
    ],
    ids=lambda settings: settings[0],
)
def test_ads_that_lack_a_picture_or_text_train_and_are_served(shop, tmp_path, settings):
    ads = read_rows(shop.spec.with_name("ads.csv"))
    for place, ad in enumerate(ads):
        ad["image"] = shop.spec.parent / ad["image"] if place % 3 else ""
        ad |= {} if place % 4 else {"description": "", "slogan": "", "title": "", "price": ""}
    log = write_rows(tmp_path / "log.csv", read_rows(shop.spec.with_name("clicks.csv"))[:2_000])
    files = [f"data.ads={write_rows(tmp_path / 'ads.csv', ads)}", f"data.log={log}"]
    workspace, spec = shop.workspace(), load_spec(shop.spec, [*files, *settings, *BRIEFLY])
    served = served_as_torch_would(workspace, spec, train(workspace, spec, False, promote=True).model)
    assert ((served > 0) & (served < 1)).all()
    assert_explains(Service(workspace), ScoreRequest([Candidate(f"ad{n}", 1) for n in range(4)], "u1"))


@pytest.mark.parametrize(
    ("kind", "features"),
    [
        ("factorized", {}),
        ("wide_deep_usm", {}),
        ("wide_deep", {}),
        ("deep", {"user": {"side": "request", "type": "tags"}}),
    ],
)
def test_a_log_needs_no_user_column_and_no_request_features(workspace, tmp_path, kind, features):
    features = features | {"style": {"side": "ad", "type": "category"}}
    spec = spec_for(tmp_path, impressions(2_000), {"user_id": None}, features=features, model={"kind": kind})
    assert served_as_torch_would(workspace, spec, train(workspace, spec, False, promote=True).model).std() > 0
    assert_explains(Service(workspace), ScoreRequest([Candidate("1", 1), Candidate("unknown", 1)]))


def test_nothing_is_published_when_onnx_differs_from_torch(workspace, tmp_path, monkeypatch):
    run = Graph.run
    monkeypatch.setattr(Graph, "run", lambda *arguments: [output + 1e-3 for output in run(*arguments)])
    with pytest.raises(ExportFailed, match="differs from torch"):
        train(workspace, spec_for(tmp_path, impressions(500)), warm_start=False, promote=True)
    assert (workspace.bundles.ids("model"), list(workspace.files.list("bundles"))) == ([], [])
    assert workspace.deployments.current().live is None


def test_avazu_trains_and_scores_with_no_catalogue(real_data, workspace, tmp_path):
    log = real_data / "avazu" / "avazu_15k.csv.gz"
    sides = {"request": ["site_id", "app_id", "device_model", "banner_pos"], "ad": ["C17", "C18", "C21"]}
    (path := tmp_path / "avazu.toml").write_text(
        f'[data]\nlog = "{log}"\nlabel = "click"\nad_id = "C14"\nuser_id = "device_id"\n[features]\n'
        + "".join(f'{n} = {{ side = "{side}", type = "category" }}\n' for side in sides for n in sides[side])
    )
    done = train(workspace, load_spec(path), warm_start=False, promote=True)
    assert done.metrics["all"]["auc"] > 0.66
    assert evaluate(workspace, str(log), None, None)["all"]["calibration"] == pytest.approx(1, abs=0.05)
