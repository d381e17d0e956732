import math

import pytest
from playwright.sync_api import expect


@pytest.fixture
def ranking(console):
    console.follow("Ranking")
    return console


def number(text):
    return float(text.strip("×%").replace(",", ""))


def test_each_row_shows_its_own_bid_and_unranked_ads_say_why(ranking, server):
    for ad_id in ("console-paused", "console-deleted"):
        server.upload(ad_id)
    server.http.patch("/v1/ads/console-paused", json={"status": "paused"})
    server.http.delete("/v1/ads/console-deleted")
    ranking.field("User ID").fill("u3")
    ranking.offer(
        ("console-paused", "1", "per click"),
        ("ad1", "2", "CPM"),
        ("stranger", "3", "CPM"),
        ("ad1", "2", "per click"),
        ("console-deleted", "1", "CPM"),
    )
    rows = ranking.rank()
    assert [row.locator(".rank, .name > *, dl div:first-child dd").all_inner_texts() for row in rows] == [
        ["1", "ad1", "2.00 per click"],
        ["2", "stranger", "Unknown ad, scored as new", "3.00 CPM"],
        ["3", "ad1", "2.00 CPM"],
        ["–", "console-paused", "Paused, so not ranked", "1.00 per click"],
        ["–", "console-deleted", "Deleted, so not ranked", "1.00 CPM"],
    ]
    assert number(ranking.figures(rows[0])["eCPM"]) == pytest.approx(
        2_000 * server.pctr("ad1", "u3"), abs=0.01
    )


def test_an_explanation_leads_from_nothing_to_the_served_score(ranking, server):
    ranking.field("User ID").fill("u3")
    ranking.field("device").fill("phone")
    ranking.offer(("ad4", "1", "per click"))
    ranking.page.get_by_role("group", name="Candidate").get_by_text("Features").click()
    ranking.field("match").fill("0,8")
    [row] = ranking.rank()
    lines = [line.locator("th, td").all_inner_texts() for line in row.locator("tbody tr").all()]
    names = [name for name, *_ in lines]
    assert (names[0], names[-2:]) == ("Knowing nothing", ["Live correction", "Position: average"])
    assert {"device", "match", "user_id", "picture"} < set(names) and "age" in row.locator("p").inner_text()
    candidates = [{"ad_id": "ad4", "bid": 1, "features": {"match": 0.8}}]
    served = server.pctr("ad4", "u3", features={"device": "phone"}, candidates=candidates)
    assert number(lines[-1][3]) == pytest.approx(100 * served, rel=0.005)
    base = number(lines[0][3]) / 100
    odds = base / (1 - base) * math.prod(number(factor) for _, _, factor, _ in lines[1:])
    assert odds == pytest.approx(served / (1 - served), rel=0.05)
    ranking.field("Position").fill("2")
    expect(ranking.rank()[0].locator("tbody th").last).to_have_text("Position: 2")


def test_a_bid_with_a_decimal_comma_is_read_rightly_or_refused(ranking):
    ranking.offer(("ad1", "", "CPM"))
    ranking.field("Bid").press_sequentially("1,50")
    assert ranking.figures(*ranking.rank()).items() >= {"Bid": "1.50 CPM", "eCPM": "1.50"}.items()
    faults = {
        "1,500": "Write 1500 or 1.500",
        "1,2,3": "Enter a number",
        "": "Enter a number",
        "-1": "from 0",
        "1e13": "from 0",
    }
    for typed, words in faults.items():
        ranking.field("Bid").fill(typed)
        ranking.press("Rank")
        ranking.expect_mistake(ranking.field("Bid"), words)
    ranking.offer(("ad1", "1", "CPM"), ("  ", "1", "CPM"))
    ranking.press("Rank")
    ranking.expect_mistake(ranking.field("Ad ID").last, "Spaces alone are not one")


def test_a_value_that_only_the_server_refuses_is_marked_on_its_own_candidate(ranking):
    ranking.offer(("ad1", "1", "CPM"), ("ad2", "1", "CPM"))
    ranking.page.get_by_role("group", name="Candidate").last.get_by_text("Features").click()
    ranking.field("match").last.fill("1e99")
    ranking.press("Rank")
    ranking.expect_mistake(ranking.field("match").last, "This number is too large.")
    ranking.field("age").fill("1e99")
    ranking.field("match").last.fill("")
    ranking.press("Rank")
    ranking.expect_mistake(ranking.field("age"), "This number is too large.")


def test_any_change_to_the_question_takes_the_answer_away(ranking):
    rows = ranking.results.locator(".ranked")
    changes = [
        lambda: ranking.field("Bid").first.fill("9"),
        lambda: ranking.field("Paid").first.select_option("cpm"),
        lambda: ranking.field("device").fill("phone"),
        lambda: ranking.field("Remove this candidate").last.click(),
        lambda: (ranking.follow("Ads"), ranking.follow("Ranking")),
    ]
    for change in changes:
        assert ranking.rank()
        change()
        expect(rows).to_have_count(0)
    expect(ranking.field("Bid").first).to_have_value("9")


def test_an_answer_that_arrives_after_a_change_is_not_shown(ranking):
    def change_meanwhile(route):
        ranking.field("Bid").first.fill("9")
        route.continue_()

    ranking.page.route("**/v1/explain", change_meanwhile)
    with ranking.page.expect_response("**/v1/explain"):
        ranking.press("Rank")
    expect(ranking.main.locator("form")).to_have_attribute("aria-busy", "false")
    expect(ranking.results.locator(".ranked")).to_have_count(0)
