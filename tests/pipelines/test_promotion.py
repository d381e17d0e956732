"""What a promotion does to the catalogue and to a canary."""

import shutil

import pytest

from sightrank.errors import Conflict, Unavailable
from sightrank.registry.promotion import promote, rollback
from sightrank.settings import Settings
from sightrank.storage.ads import Patch
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.train import train
from tests.support.shop import write_rows
from tests.support.simulation import impressions, scored_by, spec_for

CATEGORY = {"side": "ad", "type": "category"}
ADS = range(200)


def trained(workspace, folder, ads, day=0, **options):
    features = {name: CATEGORY for name in ads[0] if name != "ad"}
    log = {name: column for name, column in impressions(6_000, day, day).items() if name != "style"}
    spec = spec_for(folder, log, {"ads": str(write_rows(folder / "ads.csv", ads))}, features=features)
    result = train(workspace, spec, **({"warm_start": False, "promote": True} | options))
    assert result.refusals == []
    return result.model


def styled(ads=ADS):
    return [{"ad": ad, "style": ad % 2} for ad in ads]


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    """The second is not promoted. Its file has a further column and a further ad, and restyles ad 0."""
    folder = tmp_path_factory.mktemp("promotion")
    workspace = Workspace(Settings(workspace=folder / "workspace"))
    trained(workspace, folder, styled())
    ads = [ad | {"tone": int(ad["ad"] % 6 < 3)} for ad in styled(range(201))]
    second = trained(workspace, folder, [ads[0] | {"style": 1}, *ads[1:]], promote=False)
    workspace.database.engine.dispose()
    return workspace.folder, second


@pytest.fixture
def workspace(two_models, tmp_path):
    return Workspace(Settings(workspace=shutil.copytree(two_models[0], tmp_path / "workspace")))


@pytest.fixture
def second(two_models):
    return two_models[1]


def pctrs(workspace, ads):
    return [result.pctr for result in scored_by(workspace, ads, user_id="1")]


def test_a_canary_has_its_own_files_ads_and_the_live_model_keeps_its_scores(workspace, second):
    before = pctrs(workspace, ADS)
    promote(workspace, second, share=1e-9)
    assert pctrs(workspace, ADS) == before
    promote(workspace, second, share=1 - 1e-9)
    as_canary = pctrs(workspace, range(1, 201))
    promote(workspace, second)
    assert as_canary == pctrs(workspace, range(1, 201))


def test_a_canary_and_its_ads_outlast_the_nightly_training(workspace, second, tmp_path, capsys):
    promote(workspace, second, share=0.25)
    nightly = trained(workspace, tmp_path, styled(), day=1, warm_start=True)
    deployed = workspace.deployments.current()
    assert (deployed.live, deployed.canary, deployed.canary_share) == (nightly, second, 0.25)
    assert workspace.ads.get("0", None).features == {"style": "0", "tone": "1"}
    assert f"The canary {second} goes on" in capsys.readouterr().err

    promote(workspace, deployed.previous)
    assert workspace.deployments.current().canary is None
    assert f"The canary {second} has ended" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_promotion_that_loses_to_another_has_changed_no_ad(workspace, second, monkeypatch, share):
    before, stage = list(workspace.ads.existing()), workspace.deployments.stage
    monkeypatch.setattr(workspace.deployments, "stage", lambda model: (stage(model), stage("another")))
    with pytest.raises(Conflict, match="another promotion"):
        promote(workspace, second, share)
    assert list(workspace.ads.existing()) == before


@pytest.mark.parametrize("table", ["past_ads", "promotions"])
def test_the_switch_and_its_ads_happen_together_or_not_at_all(workspace, second, table):
    def execute(statement):
        with workspace.database.connect() as connection:
            connection.exec_driver_sql(statement)

    live, ads = workspace.deployments.current().live, list(workspace.ads.changed())
    execute(f"CREATE TRIGGER fault BEFORE INSERT ON {table} BEGIN SELECT abs(-9223372036854775808); END")
    with pytest.raises(Unavailable, match="overflow"):
        promote(workspace, second)
    assert (workspace.deployments.current().live, list(workspace.ads.changed())) == (live, ads)

    execute("DROP TRIGGER fault")
    promote(workspace, second)
    assert workspace.ads.get("0", None).features == {"style": "1", "tone": "1"}


def test_a_paused_ad_follows_its_file_and_stays_paused(workspace, second):
    workspace.ads.patch([Patch("0", paused=True)], None, lambda _: None)
    promote(workspace, second)
    assert workspace.ads.get("0", None).features == {"style": "1", "tone": "1"}
    rollback(workspace)
    ad = workspace.ads.get("0", None)
    assert (ad.features, ad.paused) == ({"style": "0"}, True)
