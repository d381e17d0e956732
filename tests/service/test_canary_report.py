"""The canary's report: its statistics on simulated users, and its counts on real joined rows."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from sightrank.api import Candidate, Event, ScoreRequest
from sightrank.client import Client
from sightrank.clock import HOUR
from sightrank.errors import Conflict
from sightrank.registry.promotion import promote, rollback
from sightrank.storage.deployments import Deployment
from sightrank_service.feedback.canary.report import canary_report, judge
from sightrank_service.feedback.canary.traffic import Span, Traffic
from sightrank_service.feedback.impression_rows import write_files
from tests.support.processes import run


def hourly_reports(seed, share, hours, users=1_000, lift=1.0, fill=1.0, ctr=0.03):
    """Users return, and differ widely in how often they come, how much they click and what a click costs.

    `fill` is the share of the users who see ads or, as a pair, of each arm's requests that show one.
    """
    random = np.random.default_rng(seed)
    is_canary, visits = random.random(users) < share, random.lognormal(-1.5, 1.3, users)
    rates = (ctr * random.gamma(1, 1, users) * np.where(is_canary, lift, 1)).clip(0, 1)
    prices, (scored, requests, clicks) = random.lognormal(0, 0.7, users), np.zeros((3, users))
    fills = np.take(fill, is_canary.astype(int)) if np.ndim(fill) else random.random(users) < fill
    for hour in range(1, hours + 1):
        new = random.binomial(asked := random.poisson(visits), 1.0 * fills)
        scored, requests, clicks = scored + asked, requests + new, clicks + random.binomial(new, rates)
        columns = is_canary, np.zeros(users, bool), np.ones(users), requests, requests, clicks, clicks
        traffic = Traffic(*(column[requests > 0] for column in (*columns, clicks * prices)))
        yield judge(
            Deployment("a", None, "b", share), traffic, np.bincount(is_canary, scored), Span(0, hour * HOUR)
        )


@pytest.mark.parametrize(("share", "fill"), [(0.05, 1.0), (0.5, 0.5), (0.5, (0.3, 0.3))])
def test_an_a_a_test_that_is_looked_at_every_hour_errs_at_most_one_time_in_twenty(share, fill):
    def errs(report):
        changes = filter(None, (report.ctr_change, report.revenue_per_request_change))
        return report.verdict != "undecided" or any(change.excludes(0) for change in changes)

    def naive_test_errs(report):
        live, canary = report.live, report.canary
        rate = (live.clicks + canary.clicks) / (live.impressions + canary.impressions)
        variance = rate * (1 - rate) * (1 / live.impressions + 1 / canary.impressions)
        return abs(canary.clicks / canary.impressions - live.clicks / live.impressions) > 1.96 * variance**0.5

    tests = [list(hourly_reports(seed, share, hours=48, fill=fill)) for seed in range(150)]
    assert np.mean([any(map(errs, looks)) for looks in tests]) <= 0.05
    assert np.mean([any(map(naive_test_errs, looks)) for looks in tests]) > 0.4


@pytest.mark.parametrize(("lift", "verdict"), [(1.3, "better"), (0.7, "worse")])
def test_a_real_difference_is_found_and_its_interval_holds_it(lift, verdict):
    for seed in range(5):
        *_, last = hourly_reports(seed, 0.5, hours=24, users=40_000, lift=lift)
        assert (last.verdict, last.measure) == (verdict, "revenue_per_request")
        for change in (last.ctr_change, last.revenue_per_request_change):
            assert change.low < lift - 1 < change.high
        assert last.live.ctr.low < 0.03 < last.live.ctr.high


def users_alike(users, rates):
    """That many users in each arm, with one request each."""
    is_canary, clicks = np.array([[False, False, True, True], [False, True, False, True]])
    counts, ones = users * np.where(clicks, np.repeat(rates, 2), 1 - np.repeat(rates, 2)), np.ones(4)
    return Traffic(is_canary, ones < 0, counts, ones, ones, 1.0 * clicks, 0 * ones, 0 * ones)


def halves(traffic, scored=(0, 0)):
    return judge(Deployment("a", None, "b", 0.5), traffic, np.array(scored), Span(0, 10 * HOUR))


def test_an_a_a_test_of_ever_new_users_errs_at_most_one_time_in_twenty():
    def errs(seed):
        shown = 2_000 * np.arange(1, 73)
        clicks = np.random.default_rng(seed).binomial(2_000, 0.02, (72, 2)).cumsum(0)
        looks = map(users_alike, shown, clicks / shown[:, None])
        return any(halves(traffic).verdict in ("better", "worse") for traffic in looks)

    assert np.mean([*map(errs, range(150))]) <= 0.05


def test_an_undecided_test_is_decided_by_about_the_traffic_that_it_asks_for():
    early = halves(users_alike(10_000, [0.05, 0.055]))
    assert (early.verdict, early.measure) == ("undecided", "ctr")
    assert f"{early.more_requests:,} more requests" in early.summary
    users = 10_000 + early.more_requests / 2
    assert halves(users_alike(0.85 * users, [0.05, 0.055])).verdict == "undecided"
    assert halves(users_alike(1.05 * users, [0.05, 0.055])).verdict == "better"
    assert halves(users_alike(1e8, [0.05, 0.05])).verdict == "same"


def test_one_robot_neither_makes_a_verdict_nor_hides_one():
    def with_robot(traffic):
        robot = Traffic(True, False, 1, 1e6, 1e6, 9e5, 0, 0)
        return halves(Traffic(*map(np.append, traffic, robot)))

    assert with_robot(users_alike(10_000, [0.05, 0.05])).verdict == "undecided"
    report = with_robot(users_alike(10_000, [0.05, 0.03]))
    assert (report.verdict, report.canary.clicks) == ("worse", 900_300)
    assert "count only a part: 1." in report.notes[-1]


@pytest.mark.parametrize(("lift", "fill", "verdict"), [(1.3, (1, 0.5), "worse"), (0.9, (0.5, 0.9), "better")])
def test_requests_that_show_no_ad_count_against_their_arm(lift, fill, verdict):
    *_, report = hourly_reports(0, 0.5, hours=24, users=40_000, lift=lift, fill=fill)
    assert (report.verdict, report.split.is_even) == (verdict, True)
    assert (report.live.fill_rate, report.canary.fill_rate) == pytest.approx(fill, abs=0.01)
    change = report.revenue_per_request_change
    assert change.low < lift * fill[1] / fill[0] - 1 < change.high


def test_a_canary_that_some_scorer_lacks_gets_no_verdict():
    report = halves(users_alike(10_000, [0.05, 0.1]), scored=(20_000, 10_000))
    assert (report.verdict, report.split.requests) == ("uneven_split", pytest.approx(1 / 3))


def visit(loop, users, clicks_on=lambda model: True):
    """Shows each user two ads. The first is clicked for 2.0. Returns the answers and the events."""
    offers = [Candidate("ad1", 1), Candidate("ad2", 1)]
    answers = loop.score_all([ScoreRequest(offers, user) for user in users])
    events = [Event("impression", each.request_id, ad) for each in answers for ad in ("ad1", "ad2")]
    events += [
        Event("click", each.request_id, "ad1", charge=2.0) for each in answers if clicks_on(each.model)
    ]
    return answers, events


def start_canary(loop, share):
    promote(loop.workspace, loop.shop.other, share)
    loop.step()


def test_the_report_counts_each_impression_once_wherever_its_rows_are(loop):
    start_canary(loop, 0.5)
    assert (canary_report(loop.workspace).verdict, canary_report(loop.workspace).since) == ("undecided", None)
    users = [*(f"v{number}" for number in range(60)), *[None] * 30]
    earlier, events = visit(loop, users)
    loop.send(events[:180])
    loop.step()
    write_files(loop.workspace, however_few=True)
    loop.send(events)
    loop.step(2 * HOUR)
    later, more = visit(loop, users)
    unfilled = loop.score(["ad1"], "saw nothing").model
    loop.send([*events, *more, Event("impression", "made up", "ad1")])
    loop.send([Event("click", earlier[-1].request_id, "ad2")])  # after its window
    loop.step()

    report = canary_report(loop.workspace)
    served = [*zip(2 * users, earlier + later, strict=True)]
    for arm in (report.live, report.canary):
        its = [user or answer.request_id for user, answer in served if answer.model == arm.model]
        scored = len(its) + (arm.model == unfilled)
        counts = (arm.users, arm.requests, arm.impressions, arm.clicks, arm.revenue)
        assert counts == (len(set(its)), scored, 2 * len(its), len(its), 2 * len(its))
        assert (arm.ctr.value, arm.revenue_per_request.value) == (0.5, pytest.approx(2 * len(its) / scored))
    assert "may still come" in report.notes[-1]


def test_only_traffic_at_this_canarys_present_share_counts(loop):
    def requests_after(change, seconds=1):
        loop.send(visit(loop, [f"v{number}" for number in range(100)])[1])
        loop.step(seconds)
        change()
        return canary_report(loop.workspace).canary.requests

    start_canary(loop, 0.5)
    assert requests_after(lambda: start_canary(loop, 0.5)) > 20
    assert requests_after(lambda: start_canary(loop, 0.6)) == 0
    assert requests_after(lambda: (rollback(loop.workspace), start_canary(loop, 0.6))) == 0
    rollback(loop.workspace)
    with pytest.raises(Conflict, match="no canary is running"):
        canary_report(loop.workspace)


def test_the_command_joins_what_is_waiting_and_gives_a_verdict(loop):
    start_canary(loop, 0.3)
    _, events = visit(loop, [f"v{number}" for number in range(400)], lambda model: model == loop.shop.live)
    loop.send([replace(event, charge=None) for event in events])
    said = run(loop.shop.folder, "models", "report").stdout
    assert "The split is as it should be" in said
    assert "The canary is worse: its CTR differs by -100.0%" in said.splitlines()[-1]
    assert json.loads(run(loop.shop.folder, "models", "report", "--json").stdout)["verdict"] == "worse"


def test_a_server_gives_the_same_report_without_loading_its_libraries(loop, serve):
    server = serve(loop.shop, "--role", "score", join=False)
    with Client(server.url, loop.shop.key) as client:
        with pytest.raises(Conflict, match="no canary"):
            client.canary_report()
        start_canary(loop, 0.3)
        loop.send(visit(loop, [f"v{number}" for number in range(200)])[1])
        loop.step()
        assert client.canary_report() == canary_report(loop.workspace)
    assert "pyarrow" not in Path(f"/proc/{server.process.pid}/maps").read_text()
