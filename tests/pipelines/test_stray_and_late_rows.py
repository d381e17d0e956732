import pytest

from sightrank.registry.model_card import model_card
from sightrank_pipelines.train import train
from tests.support.simulation import impressions, joined, spec_for

BRIEFLY = {"epochs": 3, "batch_size": 1_024}


@pytest.mark.parametrize("stray_day", [-20_000, 20, 365, 40_000])
def test_one_row_with_a_wrong_date_blocks_no_retraining(workspace, tmp_path, stray_day):
    days = [impressions(1, day=stray_day)]
    for day in range(3):
        days += [impressions(5_000, seed=day, day=day), impressions(1, day=stray_day + day)]
        done = train(workspace, spec_for(tmp_path, joined(*days), train=BRIEFLY), day > 0, True)
        assert done.refusals == []
        assert model_card(workspace).details.training.daily_rows == pytest.approx(5_000, rel=0.1)


def test_rows_that_come_late_for_a_day_already_trained_on_are_counted(workspace, tmp_path, capfd):
    first = impressions(5_000)
    train(workspace, spec_for(tmp_path, first, train=BRIEFLY), False, True)
    log = joined(first, impressions(300, seed=5), impressions(5_000, seed=1, day=1))
    assert train(workspace, spec_for(tmp_path, log, train=BRIEFLY), True, True).late_rows == 300
    assert "Passed over 300 late rows" in capfd.readouterr().err
