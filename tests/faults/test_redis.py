from contextlib import contextmanager
from itertools import count

import redis

from tests.support.processes import eventually
from tests.support.shapes import shapes
from tests.support.stores import frozen
from tests.support.traffic import accepted, knows, put, same


@contextmanager
def killed(server):
    server.kill()
    yield
    server.start()


def set_age(server, age):
    accepted(lambda: server.http.put("/v1/users/u1", json={"features": {"age": age}}))


def scores_with_age(server, age):
    return server.pctr("ad1") == same(server.pctr("ad1", features={"age": age}))


def test_scoring_uploads_and_changes_go_on_while_redis_is_killed_or_hung(cluster, redis_server):
    writer, reader = cluster.start(), cluster.serve(profile_deadline_ms=5_000)
    writer.wait()
    faults = [lambda: killed(redis_server), lambda: frozen(redis_server.process.pid)]
    for number, (fault, (picture, _)) in enumerate(zip(faults, shapes(2), strict=True), start=1):
        with fault():
            put(writer, ad_id := f"new{number}", picture)
            set_age(writer, 30 * number)
            eventually(lambda: knows(reader, ad_id) and scores_with_age(reader, 30 * number))  # noqa: B023
            eventually(lambda: reader.metric("redis_down") == 1)
            assert reader.http.get("/readyz").status_code == 200
        eventually(lambda: reader.metric("redis_down") == 0)


def test_an_emptied_or_stale_redis_changes_no_answer(cluster, redis_server):
    server, [(picture, _)] = cluster.serve(profile_deadline_ms=5_000), shapes(1)
    client, ad_ids = redis.Redis.from_url(redis_server.url), count()
    visual_ids = put(server, "first", picture)["visual_ids"]
    set_age(server, 20)
    eventually(lambda: scores_with_age(server, 20) and client.keys("sightrank:profile:*"))
    stale = {key: client.get(key) for key in client.scan_iter()}
    set_age(server, 60)
    assert not scores_with_age(server, 20)

    for entries in (stale, dict.fromkeys(stale, b"\xc1 not ours"), {}):
        client.flushall()
        for key, value in entries.items():
            client.set(key, value)
        assert scores_with_age(server, 60)
        assert put(server, f"again{next(ad_ids)}", picture)["visual_ids"] == visual_ids
    assert server.metric("encoding_lookups_total", source="encoder") == 1
