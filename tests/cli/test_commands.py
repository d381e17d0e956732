import re
import shutil
import subprocess
import sys

import pytest

from sightrank.registry.promotion import promote, rollback
from sightrank.spec import load_spec
from sightrank_pipelines.train import train
from tests.support.processes import eventually, run, run_json
from tests.support.shop import read_rows, shop_world, write_rows


def test_help_loads_none_of_the_heavy_libraries():
    heavy = {"numpy", "pydantic", "sqlalchemy", "httpx"}
    program = f"import sys, sightrank_cli.main; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_key_is_printed_once_works_at_once_and_stops_when_revoked(server, shared_shop):
    key = run(shared_shop.folder, "keys", "create", "--scope", "score").stdout.removesuffix("\n")
    assert server.client(key).get("/v1/models").json()["live"]["id"] == shared_shop.live
    assert not any(key.encode() in path.read_bytes() for path in shared_shop.folder.glob("sightrank.db*"))
    run(shared_shop.folder, "keys", "revoke", run_json(shared_shop.folder, "keys", "list")[-1]["id"])
    eventually(lambda: server.client(key).get("/v1/models").status_code == 401)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.toml"], "absent.toml"),
        (
            ["train", "{spec}", "--set", "data.label=clicked"],
            "has no column 'clicked'; did you mean 'click'?",
        ),
        (["evaluate", "{ads}"], "has no column 'user_id'"),
        (["predict", "absent.csv", "--out", "out.csv"], "absent.csv: no such file"),
        (["models", "promote", "nothing"], "there is no model 'nothing'"),
        (["models", "rollback"], "no earlier model"),
        (["keys", "create", "--scope", "admin", "--advertiser", "acme"], "--scope upload"),
        (["events", "build", "--out", "log", "--window", "soon"], "--window soon"),
    ],
)
def test_a_mistake_gives_one_line_that_names_it(shared_shop, arguments, message):
    paths = {"spec": shared_shop.spec, "ads": shared_shop.spec.parent / "ads.csv"}
    done = run(shared_shop.folder, *(argument.format(**paths) for argument in arguments), check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_evaluate_tells_new_ads_from_old_and_corrects_for_sampling(shop, tmp_path):
    rows = read_rows(shop.spec.parent / "clicks.csv")[:2_000]
    log = write_rows(tmp_path / "log.csv", [row | {"ad_id": "fresh"} for row in rows[:300]] + rows[300:])
    whole, sampled = (
        run_json(shop.folder, "evaluate", log, "--negative-sampling-rate", rate) for rate in (1, 0.5)
    )
    assert {group: metrics["rows"] for group, metrics in whole.items()} == {
        "all": 2_000,
        "old": 1_700,
        "new": 300,
    }
    margins = [f"{name}_margin" for name in ("auc", "logloss", "calibration")]
    assert list(whole["old"]) == ["rows", "clicks", "auc", "gauc", "logloss", "calibration", *margins]
    assert whole["old"]["auc"] == pytest.approx(sampled["old"]["auc"]) and whole["old"]["auc"] > 0.65
    assert sampled["old"]["calibration"] > 1.5 * whole["old"]["calibration"]


def test_import_finishes_the_good_rows_names_the_bad_and_resumes(shop, tmp_path):
    picture, blank = (
        shop_world().add_ad().picture(),
        dict.fromkeys(read_rows(shop.spec.parent / "ads.csv")[0], ""),
    )
    (tmp_path / "good.png").write_bytes(picture)
    (tmp_path / "broken.png").write_bytes(picture[:200])
    images = {"007": "good.png", "b": "missing.png", "c": "broken.png", "NA": ""}
    ads = write_rows(
        tmp_path / "ads.csv", [blank | {"ad_id": ad_id, "image": image} for ad_id, image in images.items()]
    )
    done = run(shop.folder, "ads", "import", ads, check=False)
    assert done.returncode == 1
    assert re.findall(r"ads.csv line (\d): ad '(\w)': picture (\w+)", done.stderr) == [
        ("3", "b", "missing"),
        ("4", "c", "broken"),
    ]
    assert set(shop.workspace().ads.find(images)) == {"007", "NA"}
    for name in ("missing.png", "broken.png"):
        (tmp_path / name).write_bytes(picture)
    assert run_json(shop.folder, "ads", "import", ads) == {
        "stored": 2,
        "unchanged": 2,
        "bad_rows": 0,
        "faults": [],
    }


def test_import_keeps_what_its_file_has_no_column_for(shop, tmp_path):
    row = {name: "" for name in read_rows(shop.spec.parent / "ads.csv")[0] if name != "description"}
    run(
        shop.folder,
        "ads",
        "import",
        write_rows(tmp_path / "ads.csv", [row | {"ad_id": "ad1", "topic": "food"}]),
    )
    expected = {"topic": "food", "description": shop_world().ads[1].description}
    assert shop.workspace().ads.get("ad1", None).features == expected


def test_an_export_is_safe_in_a_spreadsheet_and_imports_as_it_was(trained_shop, shop, serve, tmp_path):
    features = {"title": '=HYPERLINK("x")', "labels": ["@a", "b"], "price": -2.5, "description": "two\nlines"}
    record = serve(shop).upload("+id", shop_world().add_ad().picture(), features).json()
    assert run_json(shop.folder, "ads", "export", tmp_path / "out/ads.csv")["ads"] == 121
    last = read_rows(tmp_path / "out/ads.csv")[-1]
    assert (last["ad_id"], last["title"], last["price"]) == ("'+id", "'" + features["title"], "-2.5")
    other = trained_shop.copy(tmp_path / "other")
    assert run_json(other.folder, "ads", "import", tmp_path / "out/ads.csv")["stored"] == 1
    assert serve(other).http.get("/v1/ads/+id").json() == record


def test_only_promotion_refreshes_file_ads_and_it_undoes_no_upload_or_deletion(shop, serve, tmp_path):
    server, data = serve(shop), shutil.copytree(shop.spec.parent, tmp_path / "data")
    original = server.http.get("/v1/ads/ad3").json()["features"]["title"]
    server.upload("ad1", features={"title": "uploaded"})
    server.http.delete("/v1/ads/ad2")
    write_rows(data / "ads.csv", [ad | {"title": "edited"} for ad in read_rows(data / "ads.csv")])
    spec = load_spec(data / "spec.toml", ["train.epochs=1", "train.batch_size=1024", "model.kind=lr"])
    model = train(shop.workspace(), spec, warm_start=False, promote=False).model

    def titles():
        return [
            server.http.get(f"/v1/ads/ad{number}").json().get("features", {}).get("title")
            for number in (1, 2, 3)
        ]

    assert titles() == ["uploaded", None, original]
    promote(shop.workspace(), model)
    assert titles() == ["uploaded", None, "edited"]
    assert rollback(shop.workspace()) == shop.live
    assert titles() == ["uploaded", None, original]


def test_the_demo_trains_serves_and_ranks_a_new_ad(tmp_path, backbones, shared_shop):
    tiny = ["--set", f"codebook.image_model={backbones[0]}", "--set", f"codebook.text_model={backbones[1]}"]
    shown = run(tmp_path, "demo", *tiny).stdout
    liked, disliked = map(int, re.findall(r"^(\d) +new-ad", shown, re.MULTILINE))
    assert liked < disliked
    assert "simulated" in shown and "curl" in shown
    rates = [
        float(line.split()[-1])
        for line in shown.partition("no training:")[2].splitlines()
        if line.strip()[:1].isdigit()
    ][:4]
    assert len(rates) == 4 and rates == sorted(rates) and rates[-1] > 1.5 * rates[0]
    assert "holds your own models" in run(shared_shop.folder, "demo", check=False).stderr
