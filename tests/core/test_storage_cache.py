from threading import Event, Thread

import pytest

from sightrank.errors import Invalid
from sightrank.storage.cache import Cache
from tests.support.processes import eventually
from tests.support.stores import PASSWORD, frozen, tls_redis


@pytest.fixture
def secured(tmp_path):
    server = tls_redis(tmp_path)
    yield server
    server.kill()


def holds(cache, value):
    cache.put({"key": value}, 60)
    return cache.get_many(["key"]) == [value]


def test_redis_works_with_tls_and_a_password(secured):
    cache = Cache(secured.url)
    eventually(lambda: holds(cache, b"value"))


@pytest.mark.parametrize(
    "spoil",
    [lambda url: url.replace(PASSWORD, "wrong"), lambda url: url.partition("?")[0]],
    ids=["wrong password", "untrusted certificate"],
)
def test_a_redis_that_cannot_be_used_is_a_miss_and_is_logged_once(secured, spoil, caplog):
    cache = Cache(spoil(secured.url))
    assert not holds(cache, b"value")
    assert cache.failing
    assert caplog.text.count("Redis is failing") == 1
    assert PASSWORD not in caplog.text


def test_a_hung_redis_is_a_miss_and_is_used_again_afterwards(redis_server):
    cache = Cache(redis_server.url)
    with frozen(redis_server.process.pid):
        assert not holds(cache, b"first")
    eventually(lambda: holds(cache, b"second"))
    assert not cache.failing


def test_a_listener_is_woken_by_a_ring_even_after_redis_restarts(redis_server):
    listener, ringer, rung, stop = Cache(redis_server.url), Cache(redis_server.url), Event(), Event()
    Thread(target=listener.listen, args=[rung.set, stop], daemon=True).start()
    eventually(lambda: ringer.notify() or rung.is_set())
    redis_server.kill()
    eventually(lambda: listener.failing)
    rung.clear()
    redis_server.start()
    eventually(lambda: ringer.notify() or rung.is_set())
    stop.set()


@pytest.mark.parametrize("url", ["127.0.0.1", "redis://127.0.0.1:1/0?pasword=x"])
def test_a_wrong_url_is_refused_at_the_start(url):
    with pytest.raises(Invalid, match="SIGHTRANK_REDIS_URL"):
        Cache(url)
