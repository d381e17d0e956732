import numpy as np
import pytest

from sightrank.errors import Invalid
from sightrank.evaluation import Predictions, auc
from sightrank.spec import load_spec
from sightrank_cli.commands.compare import comparison_table
from sightrank_pipelines.compare import STUDIES, compare
from sightrank_training.report.intervals import paired_rows
from tests.support.processes import run_json
from tests.support.simulation import impressions, spec_for


def state(workspace):
    return workspace.bundles.listings(), workspace.deployments.current(), list(workspace.ads.changed())


def test_pictures_help_new_ads_and_shuffled_ones_do_not(shop):
    before = state(shop.workspace())
    settings = ["--set", "features={}", "--set", "train.epochs=15", "--set", "train.batch_size=1024"]
    rows = run_json(shop.folder, "compare", shop.spec, *settings, "--repeats", 2)["variants"]
    without, visual, shuffled = (row["changes"]["new_auc"] for row in rows)
    assert without is None
    assert max(shuffled["high"], 0) < visual["low"] < visual["value"] < visual["high"]
    assert f"{visual['value']:+.2%} [{visual['low']:+.2%}" in comparison_table(rows).splitlines()[3]
    assert state(shop.workspace()) == before


def test_ablations_leave_the_codebook_in_use(shop):
    workspace = shop.workspace()
    before = state(workspace)
    briefly = ["features={}", "train.epochs=1", "train.batch_size=2048", "codebook.epochs=1"]
    rows = compare(workspace, load_spec(shop.spec, briefly), "ablations")
    assert len({row["metrics"]["all"]["logloss"] for row in rows}) == len(STUDIES["ablations"])
    assert state(workspace) == before


def test_a_log_without_pictures_compares_only_kinds(workspace, tmp_path):
    spec = spec_for(tmp_path, impressions(4_000))
    with pytest.raises(Invalid, match="--study kinds"):
        compare(workspace, spec, "visual")
    rows = {row["variant"]: row["changes"] for row in compare(workspace, spec, "kinds")}
    assert rows["lr"]["logloss"]["low"] > 0


def test_repeating_every_ads_rows_does_not_narrow_an_interval():
    random = np.random.default_rng(0)
    click, ad = random.random(600) < 0.3, np.arange(600) // 10
    weak, strong = (
        Predictions(
            ((random.random(600) + lift * click + 0.1) / 2).round(2), click, 2.0 - click, ad, ad, ad >= 0
        )
        for lift in (0.1, 0.4)
    )
    once, repeated = (
        paired_rows({"weak": Predictions.joined([weak] * n), "strong": Predictions.joined([strong] * n)})[1]
        for n in (1, 5)
    )
    change = once["changes"]["new_auc"]
    assert change["value"] == pytest.approx(auc(strong) / auc(weak) - 1)
    assert 0 < change["low"] < change["value"] < change["high"]
    assert repeated["changes"]["new_auc"] == pytest.approx(change)
    assert once["changes"]["old_auc"] is None
