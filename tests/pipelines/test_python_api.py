"""The Python API gives the numbers that the command and the service give."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest

import sightrank
from sightrank.errors import Conflict, Invalid, NotFound
from sightrank.storage.ads import Ad
from tests.support.processes import run
from tests.support.shop import read_rows, request_for, write_rows

READERS = {
    "pandas": pd.read_csv,
    "polars": pl.read_csv,
    "arrow": pyarrow.csv.read_csv,
    "path": lambda path: path,
}


@pytest.fixture(scope="module")
def log(shared_shop, tmp_path_factory):
    rows = [row | {"old": 0.2} for row in read_rows(shared_shop.spec.with_name("clicks.csv"))[-500:]]
    return write_rows(tmp_path_factory.mktemp("log") / "log.csv", rows)


@pytest.fixture(scope="module")
def model(shared_shop):
    return sightrank.load(shared_shop.folder)


def test_every_kind_of_frame_gets_the_numbers_of_the_command_and_the_service(shared_shop, server, model, log):
    folder, out = shared_shop.folder, log.with_name("out.csv")
    run(folder, "predict", log, "--out", out)
    measured = json.loads(run(folder, "evaluate", log, "--baseline=old", "--by=slot", "--json").stdout)
    answers = (server.http.post("/v1/score", json=request_for(row)).json() for row in read_rows(log)[:20])
    served = [answer["results"][0]["pctr"] for answer in answers]
    for read in READERS.values():
        pctr = model.predict(read(log))
        assert pctr == pytest.approx([float(row["pctr"]) for row in read_rows(out)], rel=1e-6)
        assert pctr[:20] == pytest.approx(served, rel=1e-4)
        assert sightrank.evaluate(read(log), folder, baseline="old", by="slot") == measured


def test_a_frames_own_types_mean_what_the_text_means(model, log):
    frame, expected = pd.read_csv(log), model.predict(log)
    frame["device"] = frame["device"].astype("category")
    frame["interests"] = frame["interests"].str.split("|")
    frame["time"] = pd.to_datetime(frame["time"], unit="s", utc=True)
    frame["match"] = [str(value) if place % 2 else value for place, value in enumerate(frame["match"])]
    frame[7], frame["band"] = object(), pd.cut(frame["age"], 2)
    assert model.predict(frame.set_index("ad_id")[::-1]) == pytest.approx(expected[::-1], rel=1e-5)
    polars = pl.read_csv(log).with_columns(
        pl.col("device").cast(pl.Categorical), pl.col("interests").str.split("|")
    )
    assert model.predict(polars) == pytest.approx(expected)


def test_predictions_line_up_with_a_frame_that_has_an_empty_row_or_no_rows(model, log):
    frame = pd.read_csv(log)
    pctr = model.predict(frame.reindex([0, -1, 1]))
    assert pctr == pytest.approx(np.insert(model.predict(frame[:2]), 1, np.nan), nan_ok=True)
    assert len(model.predict(frame[:0])) == 0


def test_a_loaded_model_follows_the_catalogue(shop, log):
    model, frame = sightrank.load(shop.folder, shop.live), pd.read_csv(log)[:1].assign(ad_id="late")
    before = model.predict(frame)
    shop.workspace().ads.refresh([Ad("late", {"topic": "sport", "price": 80})])
    assert before != model.predict(frame) == sightrank.predict(frame, shop.folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="device"), "^the frame has no column 'device'"),
        (lambda frame: frame[:1].assign(age="old"), "the frame row 1: age is 'old'"),
        (lambda frame: frame.assign(Device="tv"), "two columns named 'device'"),
        (lambda frame: frame.to_dict(), "must be a path, or .* not dict"),
        (lambda frame: frame["age"], "is not a table"),
        (lambda frame: pl.LazyFrame({"ad_id": [1]}), "collect"),
    ],
)
def test_a_bad_frame_is_refused_with_the_reason(model, log, change, message):
    with pytest.raises(Invalid, match=message):
        model.predict(change(pd.read_csv(log)))


def test_loading_makes_no_workspace_and_names_what_is_missing(workspace, tmp_path):
    with pytest.raises(NotFound, match="no workspace"):
        sightrank.load(tmp_path / "misspelt")
    assert not (tmp_path / "misspelt").exists()
    with pytest.raises(Conflict, match="no model is live"):
        sightrank.load(workspace.folder)


def test_importing_is_light_and_predicting_needs_no_training_library(shared_shop, log):
    code = f"""
import sys, sightrank
assert "numpy" not in sys.modules
sys.modules.update(dict.fromkeys(["torch", "transformers", "sklearn", "scipy", "onnx", "polars"]))
assert sightrank.evaluate({str(log)!r}, {str(shared_shop.folder)!r}, baseline="old")["all"]["rows"] == 500
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_frames_train_the_model_that_their_files_train(trained_shop, tmp_path, monkeypatch):
    monkeypatch.chdir(data := trained_shop.spec.parent)
    roles = {"label": "click", "ad_id": "ad_id", "user_id": "user_id", "time": "time", "image": "image"}
    sections = {
        "features": {"topic": {"side": "ad", "type": "category"}},
        "model": {"kind": "lr", "visual": False},
    }

    def trained(name, log, ads):
        return sightrank.train({"data": roles | {"log": log, "ads": ads}} | sections, tmp_path / name)

    from_files = trained("files", "clicks.csv", data / "ads.csv")
    from_frames = trained("frames", pl.read_csv("clicks.csv"), pd.read_csv("ads.csv"))
    assert from_frames.metrics == from_files.metrics
    assert from_frames.report.exists()
    assert from_frames._workspace.ads.find(["ad0"])["ad0"].image_sha256
    assert not list((tmp_path / "frames").rglob("*.parquet"))
    with pytest.raises(Invalid, match=r"^data\.log has no column 'click'"):
        trained("frames", pd.read_csv("clicks.csv").drop(columns="click"), "ads.csv")
    with pytest.raises(Invalid, match=r"the spec: data\.log: Field required"):
        sightrank.train({"data": roles}, tmp_path / "frames")
