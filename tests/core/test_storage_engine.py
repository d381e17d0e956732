"""PostgreSQL as it is hosted: behind a pooler, on several hosts, and with options in the URL."""

import os
import subprocess

import psycopg
import pytest
import sqlalchemy as sa

from sightrank.errors import Invalid
from sightrank.settings import Settings
from sightrank.storage.ads import Ad
from sightrank.storage.engine import create_engine
from sightrank.storage.workspace import Workspace
from tests.support.processes import eventually, free_port, listening, program
from tests.support.stores import PASSWORD


@pytest.fixture
def pooled_url(postgres, tmp_path, monkeypatch):
    """A new database behind PgBouncer, where all clients take turns at one session."""
    monkeypatch.setenv("PATH", "/usr/sbin", prepend=os.pathsep)
    port, settings = free_port(), tmp_path / "pgbouncer.ini"
    settings.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=sightrank password={PASSWORD}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 1\n"
    )
    not_as_root = ["--user", "postgres"] if os.geteuid() == 0 else []
    with subprocess.Popen([program("pgbouncer"), "--quiet", *not_as_root, settings]) as pooler:
        try:
            eventually(lambda: listening(port))
            yield postgres.create().replace(f":{postgres.port}/", f":{port}/")
        finally:
            pooler.kill()


def test_several_clients_work_through_a_transaction_pooler(pooled_url, tmp_path):
    clients = [Workspace(Settings(workspace=tmp_path, database_url=pooled_url)) for _ in range(2)]
    for number in range(20):
        clients[number % 2].ads.refresh([Ad(f"ad{number}")])
    assert [client.ads.count() for client in clients] == [20, 20]


def test_the_urls_options_reach_libpq_and_win_over_the_defaults(postgres):
    engine = create_engine(f"{postgres.create()}?options=-c%20work_mem%3D7MB&connect_timeout=9")
    with engine.connect() as connection:
        assert connection.scalar(sa.text("SHOW work_mem")) == "7MB"
        used = connection.connection.driver_connection.info.get_parameters()
    assert (used["connect_timeout"], used["tcp_user_timeout"]) == ("9", "10000")


def test_of_several_hosts_the_one_that_takes_writes_is_used(postgres, tmp_path):
    url = postgres.create().replace("@", f"@127.0.0.1:{free_port()},")
    workspace = Workspace(Settings(workspace=tmp_path, database_url=url))
    assert workspace.ads.refresh([Ad("a")]) == 1
    with workspace.database.connect() as connection:
        name = url.rpartition("/")[2]
        connection.exec_driver_sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with pytest.raises(sa.exc.OperationalError, match="read-only"):
        create_engine(url).connect()


def test_a_password_may_hold_what_also_separates_hosts(postgres):
    with psycopg.connect(postgres.url("postgres")) as connection:
        connection.execute("CREATE USER odd PASSWORD 'a,b/c'")
    with create_engine(f"postgresql://odd:a,b/c@127.0.0.1:{postgres.port}/postgres").connect() as connection:
        assert connection.scalar(sa.text("SELECT current_user")) == "odd"


def test_a_bad_url_of_several_hosts_keeps_its_password_to_itself():
    with pytest.raises(Invalid) as refusal:
        create_engine("postgresql://me:secret%zz@127.0.0.1:1,127.0.0.1:2/ads")
    assert "secret" not in str(refusal.value)
