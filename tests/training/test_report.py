import re
import time
from typing import get_args

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sightrank.arrays import sigmoid
from sightrank.evaluation import Predictions, measure_groups
from sightrank.registry.model_card import REPORT, Details, Provenance, model_card
from sightrank.spec import ModelKind, load_spec
from sightrank.storage.bundles import Stamp
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.report.baseline import compare_with_baseline, relative_improvement
from sightrank_training.report.charts import reliability_bins
from sightrank_training.report.feature_worth import feature_worth
from sightrank_training.report.page import write_report
from tests.support.browser import PHONE, chromium, overflowing, watched_page
from tests.support.shop import write_rows

MARKUP = r"<script>alert(1)</script> $\frac{$"
SPEC = f"""
data = {{ log = "log.csv", label = "click", ad_id = "ad", user_id = "user", time = "time" }}
features = {{ '{MARKUP}' = {{ side = "request", type = "category" }} }}
train = {{ epochs = 2 }}
"""


@pytest.fixture
def report(workspace, tmp_path):
    """Trains on rows of (ad, user, click), and returns the trial, its baseline and its report."""

    def write(rows, *overrides, refusals=()):
        log = [
            {"time": 1.8e9 + n, "ad": ad, "user": f"person{user}", MARKUP: n % 2, "click": int(click)}
            for n, (ad, user, click) in enumerate(rows)
        ]
        write_rows(tmp_path / "log.csv", log)
        (tmp_path / "spec.toml").write_text(SPEC)
        with load_training_data(
            workspace, spec := load_spec(tmp_path / "spec.toml", overrides)
        ) as training_data:
            trial = (trainer := training_data.trainer(spec)).trial(training_data.rows)
            training = Provenance(
                rows=len(log), daily_rows=1, since=None, until=None, refusals=list(refusals)
            )
            details = Details(
                spec=spec.model_dump(),
                encoders=trainer.encoders,
                unknown_rows={},
                ad_columns=[],
                calibration={},
                metrics=measure_groups(trial.validation),
                training=training,
            )
            write_report(tmp_path / "report.html", workspace, Stamp.new("model"), details, trial)
            return trial, compare_with_baseline(trial), (tmp_path / "report.html").read_text("utf-8")

    return write


def test_the_shops_reports_show_everything_and_need_nothing_else(trained_shop):
    workspace = trained_shop.workspace()
    with chromium() as browser:
        for model, charts in ((trained_shop.live, 6), (trained_shop.other, 7)):
            with watched_page(browser, workspace.bundles.open(model).path(REPORT).as_uri(), PHONE) as page:
                card = model_card(workspace, model)
                date = time.strftime("%Y-%m-%d %H:%M", time.gmtime(card.created))
                assert page.inner_text("#model") == f"{model}, trained {date} UTC"
                ranked = [name.split()[0] for name in page.locator("#worth tbody th").all_inner_texts()]
                assert sorted(ranked) == sorted([*card.schema.inputs, "image"]) and "match" in ranked[:3]
                assert not overflowing(page)
                heights = "texts => texts.map(text => text.getBoundingClientRect().height)"
                assert min(page.locator("svg text:not([transform*='-90'])").evaluate_all(heights)) > 11
                new = card.details.metrics["new"]
                cells = page.locator("#accuracy tr > :last-child").all_inner_texts()
                assert cells[:4] == ["new", f"{new['rows']:,}", f"{new['clicks']:,}", f"{new['auc']:.4f}"]
                assert page.locator("svg").count() == charts
                assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
                captions = page.locator(".family").first.locator("figcaption").all_inner_texts()
                assert len(captions) > 1 and len({caption.split()[1] for caption in captions}) == 1
                assert not re.search(r"\bu\d+\b", page.inner_text("body"))


def test_the_baseline_finds_what_ads_past_rates_can_tell_and_no_more(report):
    random = np.random.default_rng(0)
    rates, ads = np.linspace(0.02, 0.6, 60), random.integers(60, size=12_000)
    trial, baseline, html = report(
        zip(ads, [0] * len(ads), random.random(len(ads)) < rates[ads], strict=True)
    )
    truth = roc_auc_score(random.random(100_000) < (pctr := random.choice(rates, 100_000)), pctr)
    assert baseline.aucs["old"] == pytest.approx(truth, abs=0.04)
    assert (baseline.aucs["new"], baseline.relaimpr["new"]) == (0.5, None)
    old = trial.validation.groups()["old"]
    gain = (roc_auc_score(old.click, old.pctr) - 0.5) / (baseline.aucs["old"] - 0.5) - 1
    assert f"<td>{gain:+.1%}</td>" in html
    assert html.index("<th>ad<small>") < html.index("<th>&lt;script&gt;alert(1)")


@pytest.mark.parametrize("kind", get_args(ModelKind))
def test_features_are_ranked_by_their_true_effects_on_every_side(workspace, tmp_path, kind):
    random, count = np.random.default_rng(0), 12_000
    ads, device, noise, match = (random.integers(size, size=count) for size in (200, 2, 2, 2))
    clicks = random.random(count) < sigmoid(2.5 * (ads % 2) + 1.2 * device - 2.5)
    columns = {"ad": ads, "topic": ads % 2, "size": ads // 2 % 2, "device": device, "noise": noise}
    columns |= {"match": match, "click": clicks.astype(int)}
    write_rows(
        tmp_path / "log.csv", [{name: each[n] for name, each in columns.items()} for n in range(count)]
    )
    sides = {"topic": "ad", "size": "ad", "device": "request", "noise": "request", "match": "candidate"}
    (tmp_path / "spec.toml").write_text(
        'data = { log = "log.csv", label = "click", ad_id = "ad" }\n'
        f'model.kind = "{kind}"\ntrain = {{ epochs = 2, batch_size = 256 }}\n'
        + "".join(
            f'features.{name} = {{ side = "{side}", type = "category" }}\n' for name, side in sides.items()
        )
    )
    with load_training_data(workspace, spec := load_spec(tmp_path / "spec.toml")) as data:
        worth = {each.name: each for each in feature_worth(data.trainer(spec).trial(data.rows)).features}
    assert [name for name in worth if name != "ad"][:2] == ["topic", "device"]
    assert all(worth[name].rise > worth[name].margin > 0 for name in ("topic", "device"))
    assert all(abs(worth[name].rise) < 0.01 for name in ("size", "noise", "match"))


def test_relaimpr_is_the_gain_in_auc_above_chance():
    assert relative_improvement(0.8, 0.7) == pytest.approx(0.5)
    assert relative_improvement(None, 0.7) is relative_improvement(0.8, 0.501) is None


def test_reliability_undoes_the_sampling_of_non_clicks():
    click, ones = np.arange(600) % 2 == 0, np.ones(600)
    rows = Predictions(ones / 11, click, np.where(click, 1.0, 10.0), ones, ones, click)
    predicted, observed, _ = reliability_bins(rows)
    assert predicted == pytest.approx([1 / 11] * 10) and observed == pytest.approx(predicted)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize(
    ("kind", "rows"), [("factorized", 50), ("wide_deep_usm", 50), ("wide_deep_usm", 200)]
)
def test_one_ad_one_user_and_one_click_still_give_a_safe_report(report, kind, rows):
    *_, html = report([("a", 1, n == 3) for n in range(rows)], f"model.kind={kind}", refusals=[MARKUP])
    assert "The gate refused" in html and "<li>&lt;script&gt;alert(1)" in html
    assert "<script" not in html and "person" not in html and not re.search(r"\bnan\b", html)
