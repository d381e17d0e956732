"""The joiner, the files of joined rows and `events build`, over simulated hours and days."""

import asyncio
import json
import random
import shutil

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from sightrank.api import Candidate, Event, ScoreRequest
from sightrank.clock import DAY, HOUR
from sightrank.storage import schema
from sightrank.storage.ads import Patch
from sightrank.storage.encodings import content_hash
from sightrank_pipelines.prune import prune
from sightrank_service.feedback.impression_retention import enforce_limits
from sightrank_service.feedback.impression_rows import write_files
from sightrank_service.feedback.joiner import Joiner
from sightrank_service.feedback.request_ids import stamp
from sightrank_service.joining import second_opinions
from tests.support.loop import built
from tests.support.processes import run

RATES = {"ad1": 0.5, "ad2": 0.2, "ad3": 0}


def live(loop):
    [outcome] = loop.workspace.outcomes.totals()
    return outcome.impressions, outcome.clicks


def rows_in(loop, table):
    return loop.workspace.database.column(sa.select(sa.func.count()).select_from(table))[0]


@pytest.mark.parametrize("seed", range(3))
def test_any_order_any_repeats_and_two_joiners_give_each_row_once(loop, seed):
    impressions, clicks = loop.show(RATES, 100)
    events = [replace(e, position=2) for e in impressions] + [replace(e, charge=0.5) for e in clicks]
    (draws := random.Random(seed)).shuffle(events := events + draws.choices(events, k=400))
    second = Joiner(loop.workspace, second_opinions(loop.workspace))
    for start in range(0, len(events), 70):
        loop.send(events[start : start + 70])
        draws.choice([loop.joiner, second]).join_next()
    loop.step(HOUR)
    assert rows_in(loop, schema.open_requests) == 0
    loop.send(events)  # and all again, once the database has forgotten them
    assert loop.build().counts["rows"] == 300
    rows, clicked = built(loop.log), {(click.request_id, click.ad_id) for click in clicks}
    assert {(row["request_id"], row["ad_id"]) for row in rows if row["click"]} == clicked
    assert {(row["position"], row["charge"] - row["click"] / 2) for row in rows} == {(2, 0)}
    assert (live(loop), loop.workspace.outcomes.totals()[0].charge) == ((300, 70), 35)


def test_a_batch_that_a_stalled_joiner_commits_late_changes_nothing(loop):
    loop.send([event for events in loop.show(RATES, 10) for event in events])
    stalled = loop.workspace.inbox.claim(1_000)
    assert loop.build(0).counts["rows"] == 30  # it does not wait for the claim to lapse
    loop.joiner._join(loop.joiner._read(stalled), 0)
    assert (loop.build(0).counts["rows"], live(loop), loop.totals().joined) == (30, (30, 7), 30)


def test_rows_need_their_record_only_until_they_are_joined(loop):
    impressions, clicks = loop.show(RATES, 10)
    loop.send(impressions)
    loop.step()
    shutil.rmtree(loop.shop.folder / "requests")
    loop.restart()
    loop.send(clicks[:3])
    loop.step(HOUR)
    loop.send(clicks[3:])
    loop.step(2 * HOUR)
    assert (live(loop), loop.totals().unrecorded) == ((30, 3), 0)
    assert [loop.build(window).counts["clicks"] for window in (1_800, 2 * HOUR)] == [3, 7]


def test_events_that_are_sent_a_day_late_still_count(loop):
    impressions, clicks = loop.show(RATES, 10)
    loop.step(DAY)
    loop.send(impressions + clicks)
    loop.step()
    assert live(loop) == (30, 7)


def test_a_lost_record_is_loud_and_one_that_turns_up_is_joined(loop):
    loop.send(loop.show(RATES, 20)[0])
    (records := loop.shop.folder / "requests").rename(away := records.with_name("away"))
    loop.step(60)
    assert loop.totals().unrecorded == 60
    build = ["events", "build", "--out", loop.log, "--window", "0s", "--json"]
    failed = run(loop.shop.folder, *build, check=False)
    assert (failed.returncode, json.loads(failed.stdout)["unrecorded"]) == (1, 60)
    assert "60 of the latest 60 impressions are missing" in failed.stderr
    run(loop.shop.folder, *build, "--max-lost", 1)

    away.rename(records)
    loop.step(600)
    assert live(loop) == (60, 0)
    assert json.loads(run(loop.shop.folder, *build).stdout).items() >= {"rows": 60, "unrecorded": 0}.items()


def test_the_cap_takes_built_rows_first_and_dropping_others_is_loud(loop):
    def an_hour():
        loop.play(RATES, 20)
        loop.step(HOUR)
        write_files(loop.workspace)

    an_hour()
    an_hour()
    loop.build()
    an_hour()
    an_hour()
    files = loop.workspace.impressions.files()
    assert [file.built for file in files] == [True, True, False, False]
    enforce_limits(loop.shop.workspace(event_max_bytes=files[2].size + files[3].size))
    assert (loop.workspace.impressions.files(), loop.totals().dropped) == (files[2:], 0)
    enforce_limits(loop.shop.workspace(event_max_bytes=files[3].size))
    assert loop.totals().dropped == 60
    counts, impressions, lost = loop.build()
    assert (counts["rows"], counts["dropped"], impressions, lost) == (180, 60, 240, 60)
    loop.step(2 * DAY)
    assert loop.build().lost == 0


def test_a_repeat_after_the_joined_rows_have_gone_leaves_a_built_row_as_it_is(loop):
    impressions, clicks = loop.show(RATES, 10)
    loop.send(impressions + clicks)
    loop.step(HOUR)
    counts, rows = loop.build().counts, built(loop.log)
    assert prune(loop.shop.workspace(event_retention_days=1e-9))["events"] == 30
    loop.send(impressions)
    loop.step(HOUR)
    assert (loop.build().counts, built(loop.log)) == (counts, rows)


def test_deleting_a_user_covers_every_stored_row_and_rewrites_only_their_hours(loop):
    for user_id in ("stays", "leaves", "stays"):
        loop.play(RATES, 10, user_id)
        loop.step(HOUR)
    loop.build()
    loop.play(RATES, 10, "leaves")
    before = {path: path.stat().st_mtime_ns for path in loop.log.glob("*.parquet")}
    loop.workspace.users.erase("leaves")
    loop.step(HOUR)
    counts, _, lost = loop.build()
    assert (counts["rows"], counts["clicks"], counts["deleted_users_rows"], lost) == (60, 14, 60, 0)
    assert [path.stat().st_mtime_ns == moment for path, moment in sorted(before.items())] == [
        True,
        False,
        True,
    ]
    for folder in (loop.log, loop.shop.folder / "impressions"):
        assert {row["user_id"] for row in built(folder)} - {None} == {"stays"}
    stored = [loop.workspace.database.rows(table.select()) for table in schema.metadata.sorted_tables]
    assert content_hash("leaves") not in repr(stored) and "leaves" not in repr(stored)


def test_the_stores_stay_flat_and_a_build_touches_only_the_new_day(loop):
    loop.restart(event_retention_days=3, record_retention_days=1)
    sizes, tables = [], [t for t in schema.metadata.sorted_tables if t.name not in ("outcomes", "changes")]
    for _ in range(12):
        for _ in range(4):
            loop.play(RATES, 10)
            loop.step(6 * HOUR)
        before = {path: path.stat().st_mtime_ns for path in loop.log.glob("*.parquet")}
        (loop.log / ".partial-killed").mkdir(parents=True)
        assert loop.build().counts["rows"] == 120 * (len(sizes) + 1)
        assert (
            before.items() <= {path: path.stat().st_mtime_ns for path in loop.log.glob("*.parquet")}.items()
        )
        assert not [*loop.log.glob(".partial-*")]
        prune(loop.workspace)
        loop.joiner.tidy()
        files = [*loop.workspace.files.list("impressions"), *loop.workspace.files.list("requests")]
        sizes.append(len(files) + sum(rows_in(loop, table) for table in tables))
    assert sizes[-1] <= sizes[5] + 15


def test_clicks_join_a_history_once_each_in_the_order_of_their_times(loop):
    loop.workspace.users.put("u1", {"clicked_ads": ["ad0"]})
    ads, now = [f"ad{number}" for number in range(1, 8)], loop.clock.now()
    request_id = loop.score(ads).request_id
    # Every other click leaves its user to be found in the record.
    clicks = [Event("click", request_id, ad, "u1" if n % 2 else None, now + n) for n, ad in enumerate(ads)]
    for click in [*reversed(clicks), *clicks]:
        loop.send([click])
        loop.step()
    assert loop.workspace.users.get("u1") == {"clicked_ads": ads[-5:]}
    loop.workspace.users.put("u1", {"clicked_ads": ["ad9"]})
    loop.step(DAY)
    loop.send([*clicks, Event("click", loop.score(["ad8"]).request_id, "ad8")])
    loop.step()
    assert loop.workspace.users.get("u1") == {"clicked_ads": ["ad9", "ad8"]}


def test_an_id_from_the_future_holds_up_nothing(loop):
    loop.send([Event("impression", f"{stamp(loop.clock.now() + HOUR)}0123456789ab-0", "ad1")])
    loop.step(20)
    assert (loop.totals().unrecorded, loop.workspace.inbox.joined_until()) == (
        1,
        pytest.approx(loop.clock.now(), abs=10),
    )


def test_a_late_impression_whose_record_has_gone_counts_as_lost_once(loop):
    impressions, _ = loop.show(RATES, 10)
    loop.send(impressions[::3])
    loop.step()
    loop.step(HOUR)
    shutil.rmtree(loop.shop.folder / "requests")
    loop.restart()
    loop.send(impressions[1::3])
    for _ in range(4):
        loop.step(600)
    assert (loop.totals().unrecorded, loop.build().counts["unrecorded"]) == (10, 10)


def test_a_click_from_before_a_deletion_stays_out_of_the_users_new_profile(loop):
    before = loop.score(["ad1"]).request_id
    loop.step(60)
    loop.workspace.users.erase("u1")
    loop.workspace.users.put("u1", {})
    loop.step()
    loop.send([Event("click", before, "ad1"), Event("click", loop.score(["ad2"]).request_id, "ad2")])
    loop.step()
    assert loop.workspace.users.get("u1") == {"clicked_ads": ["ad2"]}


def test_a_clock_that_jumps_before_a_record_is_written_loses_nothing(loop):
    answer = asyncio.run(loop.service.engine.score(ScoreRequest([Candidate("ad1", 1)])))
    loop.send([Event("impression", answer.request_id, "ad1")])
    loop.clock.advance(2 * HOUR)
    loop.joiner.join_next()
    loop.service.engine.recorder.flush()
    loop.step(1)
    assert (live(loop), loop.totals().unrecorded) == ((1, 0), 0)


def test_a_running_joiner_gives_each_impression_the_ad_as_it_was_served(loop):
    def served_with(topic):
        loop.workspace.ads.patch([Patch("ad1", {"topic": topic})], None, lambda _: None)
        loop.step()
        return [Event("impression", loop.score(["ad1"]).request_id, "ad1") for _ in range(2)]

    def join(event):
        loop.send([event])
        loop.step()

    early, late = served_with("old")
    join(early)
    newer, newest = served_with("new")
    for event in (newer, late, newest):
        join(event)
    loop.build(0)
    topics = {row["request_id"]: row["topic"] for row in built(loop.log)}
    assert [topics[event.request_id] for event in (early, late, newer, newest)] == [
        "old",
        "old",
        "new",
        "new",
    ]
