import shutil
import time
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec.structs import replace as changed

from sightrank.arrays import sigmoid
from sightrank.errors import Conflict, Invalid
from sightrank.registry.model_card import model_card
from sightrank.registry.promotion import promote
from sightrank.settings import Settings
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.train import train
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.checkpoint import load_learner
from sightrank_training.ctr.data.layout import lay_out
from sightrank_training.ctr.data.selection import Summary
from sightrank_training.ctr.gate import Gate, last_real_time
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.models.kinds import build_model
from tests.support.simulation import (
    QUICK,
    clicked,
    impressions,
    joined,
    predictions,
    spec_for,
    trainer_for,
    training_data_for,
    with_noise_for_pictures,
)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Users 40 to 43 and ads 200 to 209 were last seen on day 0, and the others on day 3."""
    folder = tmp_path_factory.mktemp("first")
    log = joined(impressions(2_000, users=range(44), ads=range(210)), impressions(8_000, seed=1, day=3))
    workspace = Workspace(Settings(workspace=folder / "workspace"))
    train(workspace, spec_for(folder, log), warm_start=False, promote=True)
    workspace.database.engine.dispose()
    return workspace


@pytest.fixture(scope="module")
def parent(first):
    return load_learner(first, model_card(first))


@pytest.fixture(scope="module")
def second(first, tmp_path_factory):
    """Day 4 brings users from 100 and ads from 300, and lacks users 0 to 3, of whom 0 was deleted."""
    folder = tmp_path_factory.mktemp("second")
    workspace = Workspace(Settings(workspace=shutil.copytree(first.folder, folder / "workspace")))
    workspace.users.erase("0")
    log = impressions(6_000, seed=2, day=4, users=[*range(4, 40), 100, 101], ads=[*range(200), 300, 301])
    spec = spec_for(folder, log, train=QUICK | {"forget_after_days": 3})
    return workspace, train(workspace, spec, warm_start=True, promote=True)


@pytest.fixture(scope="module")
def child(second):
    return load_learner(second[0], model_card(second[0], second[1].model))


def test_a_sound_day_goes_live_and_leaves_its_newest_rows_for_the_next(first, second):
    workspace, done = second
    assert (done.refusals, workspace.deployments.current().live) == ([], done.model)
    before, training = model_card(first), model_card(workspace).details.training
    assert (training.parent, training.since) == (before.id, before.details.training.until)
    assert training.rows == pytest.approx(5_400, abs=2)


def test_vocabularies_grow_and_shed_and_a_deleted_user_is_dropped(child):
    users, ads = ({*map(int, child.layout.vocabularies[name].rows)} for name in ("user", "ad"))
    assert users == {*range(1, 40), 100, 101}
    assert ads == {*range(200), 300, 301}


def test_an_absent_user_keeps_what_was_learnt_while_the_others_move_on(parent, child):
    def state(learner, user):
        return learner.posterior.state[learner.layout.vocabularies["user"].rows[user]]

    assert parent.layout.vocabularies["user"].rows["1"] != child.layout.vocabularies["user"].rows["1"]
    assert torch.equal(state(parent, "1"), state(child, "1"))
    assert not torch.equal(state(parent, "5"), state(child, "5"))
    # Odd users like odd ads, and even users even ads. Users 1 and 2 are absent, and 5 and 6 are not.
    one, two, five, six = (
        child.posterior.means()[child.layout.vocabularies["user"].rows[user], 1:-1] for user in "1256"
    )
    assert min(one @ five, two @ six) > 0 > max(one @ six, two @ five)


def test_the_optimiser_continues(parent, child):
    assert 0 < parent.optimizer_state["step/bias"] < child.optimizer_state["step/bias"]
    before, after = (
        each.posterior.updates[each.layout.vocabularies["ad"].rows["7"]] for each in (parent, child)
    )
    assert 0 < before < after


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"features": {"style": {"side": "ad", "type": "number"}}},
            "cannot change the side or type of style",
        ),
        ({"model": {"kind": "deep"}}, "needs the ID columns and"),
    ],
)
def test_another_type_or_kind_needs_a_fresh_start(first, tmp_path, change, message):
    with pytest.raises(Invalid, match=message):
        train(first, spec_for(tmp_path, impressions(100), **change), warm_start=True, promote=True)


def test_a_new_codebook_keeps_what_was_learnt_of_users_and_ads(tmp_path):
    log = impressions(8_000)
    with training_data_for(tmp_path, log) as training_data:
        rows, old = training_data.rows, with_noise_for_pictures(trainer_for(training_data), "old", width=32)
        new = with_noise_for_pictures(trainer_for(training_data), "new", width=8)
        new = replace(new, parent=old.trial(rows).learner)
        learner = new.trial(rows.where(lambda block: block["order"] < 100)).learner
        assert learner.model.fields.blocks["picture"].size == 8
        assert np.corrcoef(predictions(learner, new, rows).pctr, log["truth"])[0, 1] > 0.85


@pytest.fixture
def refusals(first, parent, tmp_path):
    """The gate's reasons for a day's log, where the candidate is the live model after a `change`."""

    def judge(log, change=lambda learner: None, daily_rows=None, refused=()):
        live, candidate = model_card(first), deepcopy(parent)
        if daily_rows:
            training = changed(live.details.training, parent="an earlier model", daily_rows=daily_rows)
            live = replace(live, details=changed(live.details, training=training))
        with torch.no_grad():
            change(candidate)
        with training_data_for(tmp_path, log) as training_data:
            batcher = Batcher(parent, training_data.dataset, trainer_for(training_data).ads)
            judge.gate = Gate(
                live,
                parent,
                batcher,
                training_data.rows,
                refused,
                training_data.dataset,
                live.ad_priors(first.bundles.open(live.id)),
            )
            return [reason.partition(":")[0] for reason in judge.gate.refusals(candidate, batcher)]

    return judge


DAY = impressions(8_000, seed=3, day=4)
NO_CLICKS = DAY | {"click": np.zeros(8_000, int)}


def test_the_gate_passes_an_equal_model(refusals):
    assert refusals(DAY, daily_rows=8_000) == []


def test_the_gate_refuses_a_worse_log_loss(refusals):
    found = refusals(DAY, lambda learner: learner.posterior.state[:, 1:].zero_())
    assert found == ["its log loss on the newest rows is worse"]


def test_the_gate_refuses_a_broken_calibration(refusals):
    assert "its calibration is broken" in refusals(DAY, lambda learner: learner.bias.add_(0.8))


@pytest.mark.parametrize("daily_rows", [100, 100_000])
def test_the_gate_refuses_a_broken_volume(refusals, daily_rows):
    assert refusals(DAY, daily_rows=daily_rows) == ["the volume looks broken"]


def test_a_day_without_clicks_is_refused_and_left_out_of_the_next(first, refusals):
    assert "the click rate looks broken" in refusals(NO_CLICKS)
    card = model_card(first)
    training = changed(card.details.training, broken_span=refusals.gate.broken_span)
    refused = [replace(card, details=changed(card.details, training=training))]
    assert refusals(joined(NO_CLICKS, impressions(3_000, seed=4, day=5)), refused=refused) == []
    assert refusals.gate.fresh.summary.rows == 3_000


def test_the_gate_refuses_a_log_with_nothing_new(refusals):
    with pytest.raises(Conflict, match="only 0 rows are newer"):
        refusals(impressions(500))


def test_rows_set_aside_from_a_log_of_whole_days_are_taken_up_next_time(first, tmp_path):
    workspace = Workspace(Settings(workspace=shutil.copytree(first.folder, tmp_path / "workspace")))
    days = [impressions(2_000, seed=day, day=day) for day in (4, 5)]
    days = [day | {"time": np.full(2_000, day["time"][1])} for day in days]
    rows = []
    for log in (days[0], joined(*days)):
        model = train(workspace, spec_for(tmp_path, log), warm_start=True, promote=False).model
        promote(workspace, model)
        rows.append(model_card(workspace).details.training.rows)
    assert rows == pytest.approx([1_800, 0.9 * 2_200], abs=2)


@pytest.mark.parametrize(("future_rows", "expected"), [(0, 1.1e9), (1, 2e9), (500, 4e9)])
def test_a_stray_row_from_the_future_counts_as_now_and_a_whole_log_of_them_does_not(
    monkeypatch, future_rows, expected
):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    times = np.r_[np.linspace(1e9, 1.1e9, 1_000 - future_rows), [4e9] * future_rows]
    assert last_real_time(Summary(1_000, 0, 0, 1e9, times.max(), times, {"time": times})) == expected


def test_a_warm_start_moves_every_kept_row_to_its_new_number(parent, tmp_path):
    log = impressions(3_000, seed=5, day=4, users=[101, *range(39, 3, -1)], ads=[300, *range(100, 200)])
    with training_data_for(tmp_path, log) as data:
        trainer = trainer_for(data)
        model = build_model(trainer.spec, trainer.encoders, None)
        layout = lay_out(data.rows, trainer.ads, model.fields.blocks.end, parent.layout, "0".__eq__)
        (child := Learner(trainer.spec, trainer.encoders, model, layout)).inherit(parent, drift=0.1)

    def rows(learner):
        blocks = {
            (name, row): block.start + row
            for name, block in model.fields.blocks.items()
            for row in range(block.size)
        }
        vocabularies = learner.layout.vocabularies.items()
        unknown = {(name, None): vocabulary.unknown for name, vocabulary in vocabularies}
        return (
            blocks
            | unknown
            | {(name, token): row for name, v in vocabularies for token, row in v.rows.items()}
        )

    before, after = rows(parent), rows(child)
    assert (before.keys() - after.keys(), after.keys() - before.keys()) == (
        {("user", "0")},
        {("user", "101"), ("ad", "300")},
    )
    kept = sorted(before.keys() & after.keys(), key=str)
    theirs, ours = ([numbers[key] for key in kept] for numbers in (before, after))
    assert np.mean(np.array(theirs) != ours) > 0.5
    assert torch.equal(child.posterior.means()[ours], parent.posterior.means()[theirs])
    centres, precisions = child.posterior.prior.chunk(2, 1)
    means, log_spreads = parent.posterior.state[theirs].chunk(2, 1)
    torch.testing.assert_close(
        (centres[ours], 1 / precisions[ours]), (means, (log_spreads.exp() ** 2 + 0.1).clamp(max=1))
    )
    new = after["ad", "300"]
    assert (centres[new].abs().max(), precisions[new].unique().tolist()) == (0, [1])


def test_a_few_new_ads_cannot_rescale_what_thousands_taught_of_a_feature(tmp_path):
    def log_of(rows, ads, day, effect):
        log = impressions(rows, seed=day, day=day, users=[0], ads=ads)
        log["quality"], luck = np.sin(log["ad"]), 0.5 * np.cos(7 * log["ad"])
        return clicked(log, sigmoid(-3 + effect * log["quality"] + luck))

    features, learner, slopes = {"quality": {"side": "ad", "type": "number"}}, None, []
    fresh = log_of(300, range(5_000, 5_300), 2, 0.5)
    # By chance, the next day's ten ads go against the rule.
    for log in (log_of(100_000, range(2_000), 0, 0.5), log_of(40_000, range(3_000, 3_010), 1, -0.2)):
        with training_data_for(tmp_path, log, features=features, train={}) as data:
            trainer = replace(trainer_for(data), parent=learner)
            learner, _ = trainer.final(trainer.trial(data.rows), data.rows)
        with training_data_for(tmp_path, fresh, features=features) as data:
            pctr = predictions(learner, trainer_for(data), data.rows).pctr
        slopes.append(np.polyfit(fresh["quality"], np.log(pctr / (1 - pctr)), 1)[0])
    assert slopes[0] == pytest.approx(0.5, abs=0.1)
    assert slopes[1] > 0.6 * slopes[0]
