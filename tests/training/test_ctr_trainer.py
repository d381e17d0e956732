import numpy as np
import pytest

from sightrank.evaluation import auc, measure, measure_groups
from sightrank.spec import TrainSpec
from sightrank_training.ctr import trainer as trainer_module
from sightrank_training.ctr import training_loop
from sightrank_training.ctr.calibration import Calibration
from sightrank_training.ctr.predicting import score
from sightrank_training.ctr.training_loop import Plan
from tests.support.simulation import (
    impressions,
    joined,
    predictions,
    trainer_for,
    training_data_for,
    with_noise_for_pictures,
)

LOG = impressions(12_000)


@pytest.fixture(scope="module")
def training_data(tmp_path_factory):
    with training_data_for(tmp_path_factory.mktemp("tastes"), LOG) as training_data:
        yield training_data


def fitted(training_data, **model):
    """The trial, and the final model's predictions for every row."""
    trainer = trainer_for(training_data, **model)
    trial = trainer.trial(training_data.rows)
    return trial, predictions(trainer.final(trial, training_data.rows)[0], trainer, training_data.rows)


def trial_rates(training_data, **model):
    trainer = trainer_for(training_data, **model)
    return predictions(trainer.trial(training_data.rows).learner, trainer, training_data.rows).pctr


def preferences(pctr):
    """How much even and odd users each prefer even ads."""
    user, ad = LOG["user"] % 2, LOG["ad"] % 2
    return [pctr[(user == u) & (ad == 0)].mean() - pctr[(user == u) & (ad == 1)].mean() for u in (0, 1)]


@pytest.mark.parametrize("kind", ["factorized", "two_tower", "deep", "wide_deep", "wide_deep_usm"])
def test_opposite_tastes_get_opposite_orders(training_data, kind):
    assert preferences(trial_rates(training_data, kind=kind)) == pytest.approx(
        preferences(LOG["truth"]), abs=0.07
    )


@pytest.mark.parametrize("model", [{"kind": "two_tower", "head": "additive"}, {"kind": "lr"}])
def test_an_additive_model_gives_every_user_one_order(training_data, model):
    pctr, logits = trial_rates(training_data, **model), np.full((40, 200), np.nan)
    logits[LOG["user"], LOG["ad"]] = np.log(pctr / (1 - pctr))
    gaps = logits - logits[0]
    assert (np.nanmax(gaps, 1) - np.nanmin(gaps, 1)).max() < 1e-4
    assert np.nanstd(logits[0]) > 0.1


def test_a_two_percent_rate_with_one_non_click_in_ten_kept_is_served_as_two_percent(tmp_path):
    log = impressions(150_000, offset=-4.4)
    assert log["truth"].mean() == pytest.approx(0.02, abs=0.001)
    kept = (log["click"] == 1) | (np.random.default_rng(1).random(150_000) < 0.1)
    sampled = {name: column[kept] for name, column in log.items()}
    with training_data_for(tmp_path, sampled, {"negative_sampling_rate": 0.1}) as training_data:
        rows = fitted(training_data)[1]
    assert np.average(rows.pctr, weights=rows.weight) == pytest.approx(log["click"].mean(), rel=0.02)


def test_useless_pictures_cost_new_ads_almost_nothing(tmp_path):
    with training_data_for(tmp_path, impressions(30_000, ads=range(1_000)), train={}) as training_data:
        blind = trainer_for(training_data)
        without, with_noise = (
            auc(trainer.trial(training_data.rows).validation.groups()["new"])
            for trainer in (blind, with_noise_for_pictures(blind))
        )
    assert without > 0.7 and with_noise > without - 0.002


def test_the_slot_an_ad_got_is_not_taken_for_its_appeal(tmp_path):
    random = np.random.default_rng(0)
    log = impressions(20_000, ads=range(20))
    favoured = log["ad"] < 10
    log["slot"] = np.where(random.random(20_000) < np.where(favoured, 0.85, 0.15), 1, 2)
    log["click"] = (random.random(20_000) < np.where(log["slot"] == 1, 0.4, 0.1)).astype(int)
    with training_data_for(tmp_path, log, {"position": "slot"}) as training_data:
        pctr = fitted(training_data)[1].pctr
    assert log["click"][favoured].mean() > 2 * log["click"][~favoured].mean()
    assert [pctr[favoured].mean(), pctr[~favoured].mean()] == pytest.approx([0.25, 0.25], abs=0.025)


def test_training_stops_early_with_its_best_weights_when_validation_gets_worse(tmp_path, monkeypatch):
    monkeypatch.setattr(training_loop, "with_slope", lambda start, *_: start)  # it would undo flipped labels
    log = impressions(4_000)
    log["click"][3_600:] = 1 - log["click"][3_600:]
    with training_data_for(tmp_path, log, train={"epochs": 40, "batch_size": 512}) as training_data:
        trial = trainer_for(training_data).trial(training_data.rows)
        kept = score(trial.learner, trial.batcher, trial.split.validation).calibrated(Calibration())
    losses = {check["step"]: check["validation"]["all"]["logloss"] for check in trial.checks}
    assert len(losses) < 10 and trial.plan.steps < max(losses)
    assert measure(kept)["logloss"] == pytest.approx(losses[trial.plan.steps])


def test_a_large_log_adds_its_held_out_rows_to_the_trial(training_data, monkeypatch):
    monkeypatch.setattr(trainer_module, "_REFIT_UP_TO_ROWS", 0)
    trainer = trainer_for(training_data)
    trial = trainer.trial(training_data.rows)
    before = predictions(trial.learner, trainer, training_data.rows)
    after = predictions(trainer.final(trial, training_data.rows)[0], trainer, training_data.rows)

    def error(rows, chosen):
        return np.abs(rows.pctr - LOG["truth"])[chosen].mean()

    assert before.is_new.any() and not after.is_new.any()
    assert error(after, before.is_new) < error(before, before.is_new)
    assert error(after, ~before.is_new) < 1.1 * error(before, ~before.is_new)
    assert measure(after)["calibration"] == pytest.approx(1, abs=0.03)


def test_a_large_first_log_keeps_the_users_it_saw_long_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "_REFIT_UP_TO_ROWS", 0)
    log = joined(impressions(1_000, users=range(40, 45), ads=range(300, 305)), impressions(4_000, day=100))
    with training_data_for(tmp_path, log) as data:
        trainer = trainer_for(data)
        learner, _ = trainer.final(trainer.trial(data.rows), data.rows)
    assert len(learner.layout.vocabularies["user"].rows) == 45
    assert len(learner.layout.vocabularies["ad"].rows) == 205


def test_a_tower_resumes_its_trial_on_every_row_and_counts_each_once(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "_TOWER_FROM_ROWS", 0)
    monkeypatch.setattr(trainer_module, "is_better", lambda *trials: True)
    with training_data_for(tmp_path, LOG, train={}) as data:
        trial = (trainer := trainer_for(data)).trial(data.rows)
        learner, _ = trainer.final(trial, data.rows)
        rows = predictions(learner, trainer, data.rows)
    assert "tower" in learner.model.parts and learner.posterior.prior is None
    assert learner.optimizer_state["step/bias"] > 2 * trial.plan.steps
    assert learner.layout.counts[learner.layout.span("ad")].sum() == 12_000
    assert not rows.is_new.any() and np.corrcoef(rows.pctr, LOG["truth"])[0, 1] > 0.9


def test_a_small_log_is_fitted_again_with_every_row(training_data):
    trial, rows = fitted(training_data)
    assert measure_groups(trial.validation)["new"]["rows"] > 1_000 and not rows.is_new.any()
    assert np.corrcoef(rows.pctr, LOG["truth"])[0, 1] > 0.95
    assert rows.pctr.mean() == pytest.approx(LOG["click"].mean(), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "rows", "plan"),
    [
        ({}, 1_000, (125, 400)),
        ({}, 50_000, (2_048, 400)),
        ({}, 4_096_000, (4_096, 2_000)),
        ({"epochs": 3, "batch_size": 100}, 1_000, (100, 30)),
    ],
)
def test_the_plan_follows_the_log(settings, rows, plan):
    assert Plan.of(TrainSpec(**settings), rows) == Plan(*plan)
