import numpy as np
import pytest

from sightrank_cli.demo.world import World
from sightrank_pipelines.draft.draft import draft
from tests.pipelines.test_draft import ADS, BASE, CLICK, ROWS, saved, uses

START, DAY = 1_767_225_600, 86_400
TIMES = START + 300 * np.arange(ROWS)
EARLIER = START - DAY * np.arange(60)


def iso(seconds):
    return seconds.astype("datetime64[s]").astype(str)


AD_TIMES = {
    "created_at": (iso(EARLIER), "ad time"),
    "Launch date": (EARLIER, "ad time"),
    "flight": (iso(EARLIER), "ad time?"),
    "updated_at": (iso(EARLIER), "left out?"),
    "last_click": (iso(EARLIER + 70 * DAY), "left out?"),
    "end_date": (iso(EARLIER + 90 * DAY), "left out?"),
    "start_date": (iso(EARLIER + 40 * DAY), "left out?"),
}
EXPECTED = {name: use for name, (_, use) in AD_TIMES.items()}


@pytest.mark.parametrize(
    ("cells", "is_feature"),
    [(TIMES, True), (iso(TIMES), True), (np.arange(ROWS), False), (2026010100 + np.arange(ROWS) % 24, False)],
)
def test_the_logs_time_is_a_feature_too_if_it_is_real(tmp_path, cells, is_feature):
    guesses = draft(str(saved(tmp_path / "log.csv", BASE | {"time": cells})), None, {}).guesses
    found = [guess.use for guess in guesses if guess.column == "time"]
    assert found == ["data.time", *["request time"] * is_feature]


def test_an_ads_start_gives_its_age_and_its_later_times_are_left_out(tmp_path):
    ads = {"ad_id": [f"a{ad}" for ad in range(60)]} | {name: cells for name, (cells, _) in AD_TIMES.items()}
    log = saved(tmp_path / "log.csv", BASE | {"time": TIMES})
    assert uses(log, saved(tmp_path / "ads.csv", ads)).items() >= EXPECTED.items()


def test_a_log_may_hold_its_ads_times(tmp_path):
    columns = BASE | {name: cells[ADS] for name, (cells, _) in AD_TIMES.items()}
    others = {"click_time": np.where(CLICK, iso(TIMES + 5), ""), "loaded_at": iso(TIMES + DAY)}
    found = uses(saved(tmp_path / "log.csv", columns | others | {"time": TIMES}))
    assert found.items() >= (EXPECTED | dict.fromkeys(others, "left out")).items()
    assert "data.time" not in uses(saved(tmp_path / "timeless.csv", columns)).values()


def test_the_tutorials_draft_has_nothing_to_check(tmp_path):
    World(ads=150, users=50).write(tmp_path, rows=10_000)
    guesses = draft(str(tmp_path / "clicks.csv"), str(tmp_path / "ads.csv"), {}).guesses
    assert [guess for guess in guesses if not guess.sure] == []
