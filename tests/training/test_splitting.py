import numpy as np
import pytest

from sightrank.storage.ads import Ad
from sightrank_training.ctr.data.dataset import stacked
from sightrank_training.ctr.data.splitting import split
from tests.support.simulation import impressions, trainer_for, training_data_for

LOG = impressions(6_000)
_clicked = {}
LOG["clicked"] = []
for _user, _ad, _click in zip(LOG["user"], LOG["ad"], LOG["click"], strict=True):
    LOG["clicked"].append("|".join(_clicked.setdefault(_user, [])[-10:]))
    _clicked[_user] += [str(_ad)] * _click


@pytest.fixture(scope="module", params=["time", "random"])
def training_data(request, tmp_path_factory):
    features, train = {"clicked": {"side": "request", "type": "ads"}}, {"epochs": 1, "batch_size": 2_000}
    folder = tmp_path_factory.mktemp("split")
    with training_data_for(
        folder, LOG, {"split": request.param}, features=features, train=train
    ) as training_data:
        yield training_data


@pytest.fixture(scope="module")
def parts(training_data):
    return [stacked(list(part)) for part in split(training_data.rows, hold_out_ads=True)[:2]]


def test_every_row_is_on_one_side(parts):
    assert sorted(np.concatenate([part["order"] for part in parts])) == list(range(6_000))


def test_whole_ads_and_some_rows_of_the_others_are_held_out(training_data, parts):
    training, validation = parts
    is_new = ~np.isin(validation["ad"], training["ad"])
    assert [is_new.sum() / 6_000, (~is_new).sum() / 6_000] == pytest.approx([0.12, 0.09], abs=0.015)
    is_later = validation["time"][~is_new].min() > training["time"].max()
    assert is_later == (training_data.dataset.spec.data.split == "time")


def test_training_histories_give_no_held_out_click_away(training_data, parts):
    training, validation = parts
    users = [training_data.dataset.users(part) for part in parts]
    held_out = set(
        zip(users[1][validation["click"] > 0], validation["ad"][validation["click"] > 0], strict=True)
    )
    remembered = {
        (user, ad)
        for user, ads in zip(users[0], training["request_histories"][:, 0], strict=True)
        for ad in ads
        if ad
    }
    assert len(remembered) > 500 and not remembered & held_out
    assert {ad for _, ad in remembered} <= set(training["ad"])


def test_only_training_rows_make_the_vocabulary_and_its_counts(training_data, parts):
    layout = trainer_for(training_data).trial(training_data.rows).learner.layout
    ads, counts = np.unique(LOG["ad"][parts[0]["order"]], return_counts=True)
    found = {int(ad): layout.counts[row] for ad, row in layout.vocabularies["ad"].rows.items()}
    assert found == dict(zip(ads, counts, strict=True))


@pytest.mark.parametrize(("pictures", "are_together"), [(100, True), (2, False)])
def test_ads_with_one_picture_are_held_out_together_unless_it_is_too_common(
    training_data, monkeypatch, pictures, are_together
):
    ads = training_data.dataset.ads
    picture = np.array([int(ad.ad_id or 0) % pictures for ad in ads])
    with_pictures = [Ad(ad.ad_id, ad.features, str(each)) for ad, each in zip(ads, picture, strict=True)]
    monkeypatch.setattr(training_data.dataset, "ads", with_pictures)
    training, validation = (stacked(list(part))["ad"] for part in split(training_data.rows, True)[:2])
    held = np.setdiff1d(validation, training)
    assert len(held) > 10 and np.isin(picture[held], picture[training]).any() != are_together
