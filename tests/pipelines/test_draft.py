import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sightrank.errors import Invalid
from sightrank.features.schema import FeatureSpec
from sightrank.spec import load_spec
from sightrank.tables.built_logs import BUILT_MARK
from sightrank_cli.demo.world import World
from sightrank_pipelines.draft.draft import draft
from sightrank_pipelines.draft.writing import as_toml
from tests.support.processes import run, run_json
from tests.support.shop import read_rows, write_rows, write_shop

ROWS = 3_000
RANDOM = np.random.default_rng(0)
CLICK = (RANDOM.random(ROWS) < 0.1).astype(int)
ADS, USERS = RANDOM.integers(60, size=ROWS), RANDOM.integers(100, size=ROWS)
BASE = {"ad_id": [f"a{ad}" for ad in ADS], "user_id": USERS, "click": CLICK}


def saved(path, columns):
    return write_rows(
        path, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


def uses(log, ads=None, **given):
    """Each column's first use, with a question mark where the draft could not tell."""
    guesses = draft(str(log), ads and str(ads), given).guesses[::-1]
    return {guess.column: guess.use + "?" * (not guess.sure) for guess in guesses}


def test_the_shops_files_give_the_shops_spec(tmp_path):
    written = load_spec(write_shop(tmp_path / "data", ("", ""), rows=4_000))
    out = tmp_path / "specs" / "spec.toml"
    said = run(tmp_path / "w", "init", written.data.log, "--ads", written.data.ads, "--out", out).stdout
    drafted = load_spec(out)
    assert tomllib.loads(out.read_text())["data"]["log"] == "../data/clicks.csv"
    assert drafted.data.model_dump(exclude={"log", "ads"}) == written.data.model_dump(exclude={"log", "ads"})
    # A slogan of one word is a category, and only `match` shows that it belongs to a candidate.
    types = {name: feature.type for name, feature in written.features.items()}
    types |= {"slogan": "category", "description": "category", "time": "time"}
    assert {name: feature.type for name, feature in drafted.features.items()} == types
    assert set(drafted.names("ad")) == {*written.names("ad"), "description"}
    assert drafted.names("candidate") == ["match"]
    assert "CHECK" in said and f"sightrank train {out}" in said


def test_a_spec_is_never_overwritten(tmp_path):
    (out := tmp_path / "spec.toml").write_text("mine")
    done = run(tmp_path / "w", "init", saved(tmp_path / "log.csv", BASE), "--out", out, check=False)
    assert done.returncode == 1 and "already exists" in done.stderr
    assert out.read_text() == "mine"


def test_columns_that_leak_or_teach_nothing_are_left_out_with_the_reason(tmp_path):
    converted = CLICK * (RANDOM.random(ROWS) < 0.1)
    columns = {
        "outcome": (np.where(CLICK, "clicked", "ignored"), "leaks"),
        "dwell": (CLICK * 20 + RANDOM.random(ROWS), "leaks"),
        "converted": (converted, "only on clicks"),
        "landing_page": (np.where(converted, "/thanks", ""), "only on clicks"),
        "click_time": (np.where(CLICK, "2026-01-03T10:00:00", ""), "only on clicks"),
        "history": ([f"a0|a{ad if click else 1}" for ad, click in zip(ADS, CLICK, strict=True)], "own ad"),
        "row": (np.arange(ROWS), "its own value"),
        "uuid": ([f"{number:x}-f" for number in RANDOM.integers(2**60, size=ROWS)], "its own value"),
        "embedding": (["|".join(map(str, vector)) for vector in RANDOM.random((ROWS, 3))], "vectors"),
        "country": (["NL"] * ROWS, "one value"),
        "notes": ([""] * ROWS, "empty"),
    }
    useful = {"match": CLICK + RANDOM.normal(size=ROWS), "rare": np.where(np.arange(ROWS) % 300, "", "x")}
    log = saved(tmp_path / "log.csv", BASE | useful | {name: cells for name, (cells, _) in columns.items()})
    text = as_toml(draft(str(log), None, {}), tmp_path)
    assert list(tomllib.loads(text)["features"]) == list(useful)
    for name, (_, reason) in columns.items():
        assert reason in next(line for line in text.splitlines() if line.startswith(f"#   {name}:"))


def test_sides_and_types_follow_from_the_values(tmp_path):
    requests = np.arange(ROWS) // 3
    columns = {
        "request_id": (requests, "left out"),
        "shown_at": (1_767_441_600_000 + 1_000 * requests, "data.time"),
        "Position": (np.arange(ROWS) % 3, "data.position"),
        "campaign_id": (ADS // 4, "ad category"),
        "price": (ADS * 3, "ad number"),
        "age": (USERS // 2 + 18, "request number"),
        "zip": ([f"{user:05}" for user in USERS], "request category"),
        "page": (requests % 7, "request category"),
        "nearness": (RANDOM.random(ROWS), "candidate number"),
        "c9": (RANDOM.integers(80, size=ROWS), "candidate category?"),
        "signed_up": ([f"{user % 28 + 1}/1/2026" for user in USERS], "request category"),
        "start date": ([f"{user % 28 + 1}/1/2026" for user in USERS], "left out?"),
    }
    found = uses(saved(tmp_path / "log.csv", BASE | {name: cells for name, (cells, _) in columns.items()}))
    assert {name: found[name] for name in columns} == {name: use for name, (_, use) in columns.items()}


def test_roles_that_no_name_gives_are_guessed_and_marked_or_given(tmp_path):
    log = saved(tmp_path / "log.csv", {"f1": USERS, "f2": ADS, "f3": ADS % 5, "f4": ADS % 7, "f5": CLICK})
    assert uses(log).items() >= {"f2": "data.ad_id?", "f5": "data.label?"}.items()
    given = uses(log, label="F5", ad_id="f1", user_id="f2")
    assert given.items() >= {"f5": "data.label", "f1": "data.ad_id", "f2": "data.user_id"}.items()


def test_odd_names_are_quoted_and_odd_cells_stay_in_their_comments(tmp_path):
    names = ['say "hi"', "a.b", "back\\slash", "東京", "x = 1 # y", "it's"]
    cells = ["1.5\n[model]", *RANDOM.random(ROWS - 1)]
    log = saved(tmp_path / 'the "log".csv', BASE | dict.fromkeys(names, cells))
    (out := tmp_path / "spec.toml").write_text(as_toml(draft(str(log), None, {}), tmp_path), "utf-8")
    assert (list(load_spec(out).features), load_spec(out).data.log) == (names, str(log))


def test_a_built_log_keeps_its_features_and_drops_its_serving_records(tmp_path):
    noise = RANDOM.random(ROWS)
    columns = BASE | {"time": 1.8e9 + noise, "device": USERS % 3, "tags": [[f"t{user}"] for user in USERS]}
    columns |= {"served_pctr": noise, "bid": noise, "new_ad": ADS < 5, "position": np.arange(ROWS) % 3}
    (folder := tmp_path / "logs").mkdir()
    pq.write_table(pa.table(columns, metadata={BUILT_MARK: "1"}), folder / "2026010312.parquet")
    assert uses(folder) == {
        **{name: f"data.{name}" for name in ("ad_id", "user_id", "time", "position")},
        **dict.fromkeys(("served_pctr", "bid", "new_ad"), "left out"),
        "click": "data.label",
        "device": "request category",
        "tags": "request tags",
    }


def test_a_large_sorted_log_is_sampled_from_end_to_end(tmp_path):
    rows = np.arange(200_000)
    columns = {"ad_id": rows % 97, "click": rows % 11 == 0, "market": np.where(rows < 190_000, "NL", "DE")}
    pq.write_table(pa.table(columns), log := tmp_path / "log.parquet")
    drafted = draft(str(log), None, {})
    assert drafted.rows < 60_000 and drafted.guesses[-1].use == "request category"


def test_doubts_about_the_ads_file_are_marked(tmp_path):
    World(ads=40).write(tmp_path, 2_000)
    log, ads = tmp_path / "clicks.csv", read_rows(tmp_path / "ads.csv")

    def with_ads(**changes):
        return uses(log, write_rows(tmp_path / "other.csv", [ad | changes for ad in ads[:-1]] + ads[-1:]))

    assert with_ads()["image"] == "data.image"
    assert with_ads(image="absent.png")["image"] == "data.image?"
    assert with_ads(image="https://example.com/a.png")["image"] == "left out?"
    totals = write_rows(tmp_path / "totals.csv", [ad | {"ctr": n / 99} for n, ad in enumerate(ads)])
    assert uses(log, totals)["ctr"] == "left out?"
    with pytest.raises(Invalid, match="lists none of the log's ads"):
        uses(log, write_rows(tmp_path / "strangers.csv", [{"ad_id": "x", "topic": "food"}]))
    with pytest.raises(Invalid, match="one name in both files"):
        uses(log, write_rows(tmp_path / "renamed.csv", [{"id": "ad1", "topic": "food"}]))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ad_id": ADS, "label": 2 * CLICK - 1, "mobile": USERS % 2}, "'label' holds"),
        ({"ad_id": ADS, "click": USERS}, "a label is 1/0"),
        ({"ad_id": ADS, "x": USERS}, "no column .* label"),
    ],
)
def test_a_log_without_a_label_is_refused(tmp_path, columns, message):
    with pytest.raises(Invalid, match=message):
        uses(saved(tmp_path / "log.csv", columns))


def test_the_movies_draft_is_their_full_spec(real_data, tmp_path):
    movies, out = real_data / "movies", tmp_path / "spec.toml"
    result = run_json(
        tmp_path / "w", "init", movies / "train.csv.gz", "--ads", movies / "ads.csv", "--out", out
    )
    drafted, full = load_spec(out), load_spec(movies / "full.toml")
    assert [column["role"] for column in result["columns"] if not column["sure"]] == []
    assert drafted.features == full.features | {"timestamp": FeatureSpec(side="request", type="time")}
    chosen = {"log", "ads", "split"}
    assert drafted.data.model_dump(exclude=chosen) == full.data.model_dump(exclude=chosen)


def test_avazus_unnamed_ad_is_found_and_marked(real_data):
    found = uses(real_data / "avazu" / "avazu_15k.csv.gz")
    assert (found["click"], found["C14"], found["device_id"]) == (
        "data.label",
        "data.ad_id?",
        "data.user_id?",
    )
    assert sum("category" in use for use in found.values()) == 19


def test_another_models_prediction_is_left_out_and_other_fractions_are_kept(tmp_path):
    random = np.random.default_rng(1)
    chance = random.beta(2, 12, ROWS)
    predicted = ["lgbm_pctr", "pCTR", "click_prob", "prediction", "xgb_score", "Predicted CTR"]
    columns = dict.fromkeys(predicted, chance / 2) | {"s": chance, "past_ctr": chance}
    columns |= {"relevance": chance * 2 % 1, "noise": random.permutation(chance)}
    columns |= {name: random.random(ROWS) for name in ("rain_probability", "predicted_age", "app_ctr")}
    found = uses(saved(tmp_path / "log.csv", BASE | columns | {"click": 1 * (random.random(ROWS) < chance)}))
    left_out = {name: use for name, use in found.items() if use.startswith("left out")}
    assert left_out == dict.fromkeys(predicted, "left out") | {"s": "left out?"}


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("shopper_id", "data.user_id"),
        ("SubscriberID", "data.user_id"),
        ("buyer_uuid", "data.user_id?"),
        ("diner_id", "request category?"),
    ],
)
def test_the_user_is_found_by_other_names_or_else_asked_about(tmp_path, name, use):
    columns = {"ad_id": BASE["ad_id"], "click": CLICK, name: [f"u{user}" for user in USERS]}
    assert uses(saved(tmp_path / "log.csv", columns))[name] == use
