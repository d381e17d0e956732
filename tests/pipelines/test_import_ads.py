import pytest

from sightrank.errors import Invalid
from sightrank_pipelines.import_ads import import_ads
from tests.support.shop import write_rows


def test_a_file_of_some_columns_changes_only_those(shop, tmp_path):
    workspace, rows = shop.workspace(), [{"ad_id": "ad1", "Price": 1234}, {"ad_id": "new", "Price": 5}]
    before = workspace.ads.get("ad1", None)
    assert import_ads(workspace, str(write_rows(tmp_path / "prices.csv", rows)), None).stored == 2
    after = workspace.ads.get("ad1", None)
    assert (after.features, after.image_sha256) == (before.features | {"price": 1234}, before.image_sha256)
    assert workspace.ads.get("new", None).features == {"price": 5}


def test_a_misspelt_column_is_not_taken_for_an_absent_one(shop, tmp_path):
    file = write_rows(tmp_path / "prices.csv", [{"ad_id": "ad1", "prices": 1234}])
    with pytest.raises(Invalid, match="did you mean 'price'"):
        import_ads(shop.workspace(), str(file), None)


def test_a_folders_files_must_agree_or_one_would_blank_what_the_other_sets(shop, tmp_path):
    (folder := tmp_path / "ads").mkdir()
    write_rows(folder / "a.csv", [{"ad_id": "ad1", "price": 1}])
    write_rows(folder / "b.csv", [{"ad_id": "ad2", "topic": "food"}])
    with pytest.raises(Invalid, match="no column"):
        import_ads(shop.workspace(), str(folder), None)
