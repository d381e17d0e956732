import pytest
from playwright.sync_api import expect

from sightrank.registry.promotion import promote
from tests.support.browser import DESKTOP, PHONE, overflowing, watched_page
from tests.support.console import Console
from tests.support.processes import eventually


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_each_model_shows_its_metrics_and_links_to_its_report(console, server, shared_shop):
    console.follow("Models")
    auc = server.http.get("/v1/models").json()["live"]["metrics"]["all"]["auc"]
    expect(console.main.locator(".model h2")).to_have_text([shared_shop.live, shared_shop.other])
    expect(console.main.locator(".model").first).to_contain_text(f"{auc:.4f}")
    assert not overflowing(console.page)

    console.follow(f"Training report of {shared_shop.live}", shared_shop.live)
    report = console.page.frame_locator("iframe")
    expect(report.locator("#model")).to_contain_text(f"{shared_shop.live}, trained 20")
    expect(report.locator(".bar").first).to_have_css("background-color", "rgb(47, 84, 208)")
    expect(report.locator("img").first).not_to_have_js_property("naturalWidth", 0)
    frame = console.page.frames[1]
    eventually(lambda: frame.evaluate("document.documentElement.scrollHeight <= innerHeight"))
    assert not overflowing(console.page) and not overflowing(frame)
    with console.page.expect_download() as download:
        console.press("Download")
    assert download.value.path().read_bytes() == server.http.get("/v1/models/live/report").content


def test_a_canary_clears_old_rankings_and_gets_a_verdict_that_fits_a_phone(browser, shop, serve):
    server = serve(shop, live_correction=False)
    with watched_page(browser, server.url, PHONE) as page:
        (console := Console(page)).connect(shop.key)
        console.follow("Ranking")
        console.rank()
        promote(shop.workspace(), shop.other, 0.5)
        expect(console.results).to_contain_text("The deployed models have changed.")
        expect(console.results.locator(".ranked")).to_have_count(0)
        console.follow("Models")
        expect(page.locator(".canary .badge")).to_have_text("Too early to tell")

        eventually(lambda: shop.other in {server.score(["ad1"], f"u{n}")["model"] for n in range(10)}, 60)
        events = []
        for number in range(600):
            answer = server.score(["ad1"], f"visitor{number}")
            event = {"request_id": answer["request_id"], "ad_id": "ad1"}
            events.append(event | {"type": "impression"})
            if number % 10 < (7 if answer["model"] == shop.other else 2):
                events.append(event | {"type": "click", "charge": 0.4})
        server.http.post("/v1/events", json={"events": events})

        def whole_report():
            report = server.http.get("/v1/models/canary").json()
            return report["live"]["clicks"] + report["canary"]["clicks"] == len(events) - 600 and report

        report = eventually(whole_report, 60)
        console.press("Refresh")
        expect(page.locator(".canary .badge")).to_have_text("Better")
        expect(page.locator(".verdict")).to_have_text(report["summary"])
        expect(page.locator(".canary")).to_contain_text(f"{report['ctr_change']['low']:+.1%} to ")
        canary = page.locator(".model").filter(has_text="Canary · 50%")
        assert console.figures(canary)["Impressions"] == str(report["canary"]["impressions"])
        assert not overflowing(page)

        promote(shop.workspace(), shop.other)
        expect(page.locator(".model .badge")).to_have_text(["Live · 100%", "Previous"])
        expect(page.locator(".canary")).to_have_count(0)
