"""The same promises from SQLite and from PostgreSQL."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from sightrank.errors import Conflict, Forbidden, Invalid, NotFound, Unavailable
from sightrank.settings import Settings
from sightrank.storage import database, schema
from sightrank.storage.ads import Ad
from sightrank.storage.database import Database
from sightrank.storage.deployments import Deployment
from sightrank.storage.encodings import Encoding, content_hash
from sightrank.storage.outcomes import Outcome
from sightrank.storage.workspace import Workspace
from tests.support.processes import free_port
from tests.support.stores import PASSWORD


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("postgres").create()


@pytest.fixture
def stores(url, tmp_path):
    workspace = Workspace(Settings(workspace=tmp_path, database_url=url))
    yield workspace
    workspace.database.engine.dispose()


def upload(stores, *ads, advertiser=None):
    return stores.ads.upload(ads, advertiser, lambda _: None, claim=True)


def test_the_migrations_make_the_declared_schema(stores):
    with stores.database.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == database.REVISION
        for table in schema.metadata.sorted_tables:
            key = sa.inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def test_first_starts_at_the_same_moment_all_get_one_schema(url):
    together = threading.Barrier(6)

    def start(_):
        together.wait()
        opened = Database(url, lambda: None)
        head = opened.since(None)[0]
        opened.engine.dispose()
        return head

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(start, range(6)))) == 1


def test_a_database_from_a_newer_version_is_refused(stores, url):
    with stores.database.connect() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = 'later'"))
    with pytest.raises(Conflict, match="newer Sightrank"):
        Database(url, lambda: None)


def test_a_reader_of_the_counter_misses_none_of_many_writers_changes(stores):
    head, seen = stores.database.since(None)[0], set()
    with ThreadPoolExecutor(6) as pool:
        writes = [pool.submit(upload, stores, Ad(f"ad{number}")) for number in range(90)]
        finished = False
        while not finished:
            finished = all(write.done() for write in writes)
            before, head = head, stores.database.since(head)[0]
            seen |= {ad.ad_id for page in stores.ads.changed(before.change, head.change) for ad in page}
    assert seen == {f"ad{number}" for number in range(90)}


def test_a_failed_change_leaves_no_trace(stores):
    def refuse(_):
        raise Conflict("refused")

    head = stores.database.since(None)[0]
    with pytest.raises(Conflict):
        stores.ads.upload([Ad("a")], None, refuse, claim=True)
    assert stores.database.since(head) == (head, set())
    assert stores.ads.count() == 0


def test_pages_of_one_change_give_each_ad_once_however_the_database_sorts(stores):
    ids = ["a", "A", "a ", "-a", "a-1", "a1", "Z", "é", "e", "東京", "007", "7", "a/b", "%", "😀"]
    upload(stores, *(Ad(ad_id, {"title": f"{ad_id}\0"}) for ad_id in ids))
    paged = [ad for page in stores.ads.changed(page=2) for ad in page]
    assert sorted((ad.ad_id, ad.features["title"]) for ad in paged) == [(i, f"{i}\0") for i in sorted(ids)]


def test_an_ad_keeps_its_owner_and_its_versions(stores):
    upload(stores, Ad("a", {"price": 1}), advertiser="acme")
    upload(stores, Ad("a", {"price": 2}))
    stores.ads.delete("a", "acme")
    with pytest.raises(Forbidden):
        upload(stores, Ad("a"), advertiser="rival")
    assert stores.ads.refresh([Ad("a", {"price": 3})]) == 0
    _, second, last = versions = stores.ads.versions(["a"], 0, 99)["a"]
    assert [version.features for version in versions] == ['{"price":1}', '{"price":2}', "{}"]
    assert stores.ads.versions(["a"], second.change, second.change)["a"] == [second, last]
    assert stores.ads.versions(["a", "b"], last.change, 99) == {"a": [last]}


def test_the_first_encoding_of_a_picture_stays(stores):
    first, second = (Encoding.of([number, 9], np.arange(3) + number) for number in (1, 2))
    stores.encodings.put("codebook", {"hash": first})
    stores.encodings.put("codebook", {"hash": second})
    upload(stores, Ad("a", image_sha256="hash"))
    assert stores.encodings.of_ads("codebook", None, 1, 10) == {"a": first}


def test_keys_are_found_by_hash_and_revoked(stores):
    key, secret = stores.keys.create("upload", "acme")
    assert stores.keys.by_hash() == {content_hash(secret.encode()): key}
    stores.keys.revoke(secret)
    assert stores.keys.by_hash()[content_hash(secret.encode())].revoked is True
    with pytest.raises(NotFound):
        stores.keys.revoke("other")


def test_a_rollback_returns_through_earlier_models(stores):
    def switch(model, share=1, rolling_back=None):
        stores.deployments.stage(model)
        stores.deployments.switch(model, share, rolling_back)
        return stores.deployments.current()

    switch("a")
    switch("b")
    assert switch("c", 0.25) == Deployment("b", "a", "c", 0.25, None, pytest.approx(time.time(), abs=60))
    assert switch("c") == Deployment("c", "b")
    assert switch("b", rolling_back="c") == Deployment("b", "a")


def test_a_deleted_user_is_kept_out_until_they_return(stores):
    stores.users.put("u", {"seen": ["x"]})
    stores.users.erase("u")
    erasures = stores.users.erasures()
    assert (stores.users.get("u"), erasures.until("u"), erasures.until("v")) == (None, math.inf, -math.inf)
    assert content_hash("u") not in erasures.times
    stores.users.put("u", {})
    assert stores.users.erasures().until("u") == pytest.approx(time.time(), abs=60)


def test_rows_are_deleted_in_steps(stores, monkeypatch):
    monkeypatch.setattr(database, "_DELETE_STEP", 3)
    for number in range(10):
        upload(stores, Ad("a", {"price": number}), Ad(f"b{number}"))
    change = schema.changes.c.change
    assert stores.database.delete_in_steps(change, change % 5 > 0) == 8
    assert sorted(stores.database.column(schema.changes.select())) == [0, 5, 10]


def test_outcomes_add_up_over_the_latest_hours(stores):
    for hour in range(3):
        with stores.database.connect() as connection:
            stores.outcomes.add(connection, [(3600 * hour, Outcome("m", True, 10, hour, 0.5, 2.0))])
    assert stores.outcomes.totals(latest_hours=2) == [Outcome("m", True, 20, 3, 1.0, 4.0)]


def test_a_stuck_writer_loses_the_lock(postgres, monkeypatch):
    monkeypatch.setattr(database, "STUCK_SECONDS", 1)
    opened = Database(postgres.create(), lambda: None)
    with pytest.raises(Unavailable), opened.change(), opened.change() as (_, second):
        pass
    assert opened.since(None)[0].change == second == 1


def test_a_database_that_has_become_a_replica_is_unavailable(postgres):
    url = postgres.create()
    Database(url, lambda: None).engine.dispose()
    replica = Database(f"{url}?options=-cdefault_transaction_read_only%3Don", lambda: None)
    with pytest.raises(Unavailable, match="read-only"), replica.change():
        pass


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("postgresql://me:{password}@127.0.0.1:{port}/ads", Unavailable, "connection"),
        ("postgresql://me:{password}@127.0.0.1:port/ads", Invalid, "SIGHTRANK_DATABASE_URL"),
        ("mysql://me:{password}@127.0.0.1:{port}/ads", Invalid, "SIGHTRANK_DATABASE_URL"),
        ("sqlite:///{file}", Unavailable, "not a database"),
    ],
)
def test_a_wrong_url_gives_one_line_without_the_password(tmp_path, text, error, cause):
    (file := tmp_path / "notes").write_text("notes " * 100)
    with pytest.raises(error, match=cause) as raised:
        Database(text.format(password=PASSWORD, port=free_port(), file=file), lambda: None)
    assert PASSWORD not in str(raised.value)
    assert "\n" not in str(raised.value)
