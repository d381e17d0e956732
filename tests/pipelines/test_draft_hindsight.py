import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sightrank.arrays import sigmoid
from sightrank_pipelines.draft.draft import draft


def figures(random, keys, clicks, rates):
    """For each key: figures computed from the log's own clicks, and honest ones."""
    shown, clicked = (np.bincount(keys, counted, len(rates)) for counted in (None, clicks))
    smoothed = (clicked + 20 * clicks.mean()) / (shown + 20)
    rate = clicked / np.maximum(shown, 1)
    leaks = {"rate": rate, "rounded": rate.round(2), "smoothed": smoothed, "logged": np.log(rate + 0.01)}
    honest = {
        "earlier": random.binomial(200, rates) / 200,
        "truth": rates,
        "age": random.integers(18, 80, len(rates)),
        "activity": shown + 0.5,
    }
    return leaks | {"count": clicked}, honest


def simulated(seed, rows, size, spread):
    """Keys of very unequal activity, their true click rates, and a log of them."""
    random = np.random.default_rng(seed)
    activity, rates = random.lognormal(0, 1, size), sigmoid(random.normal(-2.5, spread, size))
    keys = random.choice(size, rows, p=activity / activity.sum())
    clicks = (random.random(rows) < rates[keys]).astype(int)
    return random, keys, clicks, *figures(random, keys, clicks, rates)


def written(path, columns):
    pq.write_table(pa.table(columns), path)
    return str(path)


def leaking(log, ads=None):
    guesses = [guess for guess in draft(log, ads, {}).guesses if "leaks" in guess.reason]
    assert all(guess.use == "left out" and not guess.sure for guess in guesses)
    return [guess.column for guess in guesses]


@pytest.mark.parametrize(
    ("seed", "key", "rows", "size", "spread"),
    [
        (0, "user_id", 10_000, 500, 0),
        (1, "user_id", 10_000, 1_000, 0.8),
        (2, "site", 10_000, 200, 0.5),
        (3, "user_id", 300_000, 15_000, 0),
        (4, "user_id", 300_000, 1_000, 0.5),
    ],
)
def test_a_keys_own_clicks_are_found_and_honest_figures_kept(tmp_path, seed, key, rows, size, spread):
    random, keys, clicks, leaks, honest = simulated(seed, rows, size, spread)
    log = {"ad_id": random.integers(50, size=rows), key: keys, "click": clicks}
    log |= {name: values[keys] for name, values in (leaks | honest).items()}
    assert leaking(written(tmp_path / "log.parquet", log)) == list(leaks)


@pytest.mark.parametrize(("seed", "rows"), [(0, 10_000), (1, 10_000), (2, 150_000)])
def test_they_are_found_in_the_ads_file(tmp_path, seed, rows):
    _, ads, clicks, leaks, honest = simulated(seed, rows, 300, 0.5)
    columns = {"ad_id": np.arange(300)} | leaks | honest | {"past_ctr": honest["earlier"]}
    listed = written(tmp_path / "ads.parquet", {name: values[::-1] for name, values in columns.items()})
    log = written(tmp_path / "log.parquet", {"ad_id": ads, "click": clicks})
    assert leaking(log, listed) == list(leaks)
    assert [guess.column for guess in draft(log, listed, {}).guesses if guess.type] == [*honest, "past_ctr"]


def test_a_rate_is_found_without_its_key(tmp_path):
    random, keys, clicks, leaks, honest = simulated(0, 20_000, 500, 0.5)
    log = {"ad_id": random.integers(50, size=len(keys)), "click": clicks}
    log |= {"rate": leaks["rate"][keys], "earlier": honest["earlier"][keys]}
    assert leaking(written(tmp_path / "log.parquet", log)) == ["rate"]


@pytest.mark.parametrize(("seed", "size"), [(0, 30), (1, 300)])
def test_figures_of_each_users_earlier_rows_are_kept(tmp_path, seed, size):
    random, users, clicks, _, _ = simulated(seed, 30_000, size, 0.5)
    shown, clicked = np.zeros((2, len(users)))
    for user in range(size):
        rows = np.flatnonzero(users == user)
        shown[rows], clicked[rows] = np.arange(len(rows)), clicks[rows].cumsum() - clicks[rows]
    log = {"ad_id": random.integers(50, size=len(users)), "user_id": users, "click": clicks}
    log |= {"count": clicked, "logged": np.log1p(clicked), "rate": ((clicked + 1) / (shown + 10)).round(3)}
    assert leaking(written(tmp_path / "log.parquet", log)) == []


def test_one_click_for_each_request_is_no_leak(tmp_path):
    random = np.random.default_rng(0)
    sizes = random.integers(2, 9, 2_000)
    requests = np.repeat(np.arange(len(sizes)), sizes)
    log = {"ad_id": random.integers(50, size=len(requests)), "request_id": requests}
    log |= {"click": np.diff(requests, prepend=-1), "slots": sizes[requests]}
    log["temperature"] = random.normal(size=len(sizes))[requests]
    assert leaking(written(tmp_path / "log.parquet", log)) == []
