import os
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from sightrank.settings import Settings
from sightrank.storage.workspace import Workspace
from tests.support.clock import Clock
from tests.support.loop import Loop
from tests.support.processes import RedisServer, Server
from tests.support.shop import Shop
from tests.support.stores import S3, Postgres, Site

REAL_DATA = os.environ.get("SIGHTRANK_TEST_DATA")

# Tests must never reach a developer's own database, bucket or Redis.
for name in {name for name in os.environ if name.startswith(("SIGHTRANK_", "AWS_"))} - {
    "SIGHTRANK_TEST_DATA"
}:
    del os.environ[name]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so a skip there means that something went untested."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture
def workspace(tmp_path):
    return Workspace(Settings(workspace=tmp_path / "workspace"))


@pytest.fixture
def clock(tmp_path, monkeypatch):
    """Moves the time of this process, and of those that it starts."""
    clock = Clock(tmp_path)
    monkeypatch.setattr(time, "time", clock.now)
    for name, value in clock.variables.items():
        monkeypatch.setenv(name, value)
    return clock


@pytest.fixture
def loop(shop, clock):
    return Loop(shop, clock)


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    from tests.support.backbones import tiny_backbones

    return tiny_backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture(scope="session")
def real_data():
    return Path(REAL_DATA) if REAL_DATA else pytest.skip("SIGHTRANK_TEST_DATA does not name the real data")


@pytest.fixture(scope="session")
def trained_shop(tmp_path_factory, backbones):
    """Never changed: tests take a copy."""
    return Shop.train(tmp_path_factory.mktemp("shop"), backbones)


@pytest.fixture
def shop(trained_shop, tmp_path):
    return trained_shop.copy(tmp_path / "shop")


@pytest.fixture
def serve():
    """Starts servers on a shop, with further arguments and settings, and stops them afterwards."""
    started = []

    def start(shop, *arguments, **settings):
        started.append(Server(shop.folder, shop.key, *arguments, **settings))
        return started[-1].wait()

    yield start
    for server in started:
        server.stop()


@pytest.fixture(scope="session")
def shared_shop(trained_shop, tmp_path_factory):
    return trained_shop.copy(tmp_path_factory.mktemp("shared") / "shop")


@pytest.fixture(scope="session")
def server(shared_shop):
    """One server for the tests that only add ads and keys of their own. Their events move no pCTR."""
    running = Server(shared_shop.folder, shared_shop.key, uploads_per_second=10_000, live_correction=False)
    yield running.wait()
    running.stop()


@pytest.fixture
def redis_server(tmp_path):
    running = RedisServer(tmp_path)
    yield running
    running.kill()


@pytest.fixture(scope="session")
def postgres():
    running = Postgres()
    yield running
    running.remove()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    running = S3(tmp_path_factory.mktemp("s3"))
    yield running
    running.kill()


@pytest.fixture
def bucket_url(s3, tmp_path, monkeypatch):
    """An empty prefix, which this process and those that it starts can reach."""
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://ads/{tmp_path.name}"


@pytest.fixture
def standalone(shop):
    """The shop on SQLite and a folder."""
    with closing(Site(shop)) as site:
        yield site


@pytest.fixture
def cluster(shop, postgres, bucket_url, redis_server):
    """The shop on PostgreSQL, S3 and Redis."""
    with closing(Site(shop)) as site:
        yield site.move_to(database_url=postgres.create(), storage_url=bucket_url, redis_url=redis_server.url)


@pytest.fixture(params=["standalone", "cluster"])
def site(request):
    return request.getfixturevalue(request.param)
