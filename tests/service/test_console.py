from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, watched_page
from tests.support.shop import shop_world

PICTURE = shop_world().ads[7].picture()
MARKUP = "<img src=x onerror=alert(1)>/<b>&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server.url) as page:
        yield page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def connect(page, key, outcome="Connected."):
    page.get_by_label("API key").fill(key)
    press(page, "Connect")
    expect(page.locator("#connection")).to_have_text(outcome)


def upload(page, ad_id, outcome="can be ranked now", picture=PICTURE):
    page.locator("#file").set_input_files(
        {"name": f"{ad_id}.png", "mimeType": "image/png", "buffer": picture}
    )
    page.get_by_label("Ad ID", exact=True).fill(ad_id)
    press(page, "Upload")
    expect(page.locator("#upload-status")).to_contain_text(outcome)


def test_a_dropped_creative_gets_visual_ids_look_alikes_and_ranks(page, server, shared_shop):
    connect(page, shared_shop.key)
    auc = server.http.get("/v1/models").json()["live"]["metrics"]["all"]["auc"]
    expect(page.locator("#models")).to_contain_text(shared_shop.live)
    expect(page.locator("#models")).to_contain_text(f"{auc:.4f}")

    dropped = page.evaluate_handle(
        """bytes => {
            const dropped = new DataTransfer();
            dropped.items.add(new File([new Uint8Array(bytes)], "a.png"));
            return dropped;
        }""",
        list(PICTURE),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    page.get_by_label("price").fill("12.5")
    press(page, "Upload")
    expect(page.locator("#similar img:visible")).to_have_count(8)
    ad_id = page.get_by_label("Ad ID", exact=True).input_value()
    record = server.http.get(f"/v1/ads/{ad_id}").json()
    assert record["features"] == {"price": 12.5}
    assert page.locator("#visual-ids span").all_inner_texts() == [*map(str, record["visual_ids"])]
    assert "ad7" in page.locator("#similar strong").all_inner_texts()

    page.get_by_label("User ID").fill("u3")
    page.get_by_label("device").fill("phone")
    page.get_by_label("Bid", exact=True).first.fill("40")
    press(page, "Rank")
    expect(page.locator("#ranks tbody img:visible")).to_have_count(4)
    pctr = server.pctr(ad_id, "u3", features={"device": "phone"})
    rank, ad, _, ecpm = page.locator("#ranks tbody tr").first.locator("td").all_inner_texts()
    assert (rank, ad, float(ecpm)) == ("1", ad_id, pytest.approx(40_000 * pctr, abs=0.02))

    press(page, "Delete this upload")
    expect(page.locator("#upload-status")).to_contain_text("was deleted")
    assert server.http.get(f"/v1/ads/{ad_id}").status_code == 404


def test_the_key_is_kept_in_no_url_and_no_storage(page, server, shared_shop):
    connect(page, "sr_wrong", "This key is not valid here.")
    expect(page.get_by_role("button", name="Upload")).to_be_disabled()
    connect(page, shared_shop.key)
    assert page.url == f"{server.url}/"
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert page.evaluate("sessionStorage.length") == 0


def test_an_existing_ad_is_replaced_only_on_request(page, server, shared_shop):
    before = server.upload("console-kept", shop_world().ads[1].picture(), {"price": 3}).json()
    connect(page, shared_shop.key)
    upload(page, "console-kept", "already exists")
    page.get_by_label("Replace").check()
    upload(page, "ad2", "ad2 already exists")
    assert server.http.get("/v1/ads/console-kept").json() == before
    upload(page, "console-kept", "console-kept already exists")
    page.get_by_label("Replace").check()
    press(page, "Upload")
    expect(page.locator("#upload-status")).to_contain_text("can be ranked now")
    assert server.http.get("/v1/ads/console-kept").json()["image_sha256"] != before["image_sha256"]
    server.http.delete("/v1/ads/console-kept")


def test_users_text_stays_text(page, server, shared_shop):
    connect(page, shared_shop.key)
    upload(page, MARKUP)
    press(page, "Rank")
    expect(page.locator("#ranks tbody")).to_contain_text(MARKUP)
    page.get_by_label("Ad ID", exact=True).fill("ad7")
    press(page, "Look up")
    expect(page.locator("#similar")).to_contain_text(MARKUP)
    assert page.locator("b, img[src=x]").count() == 0
    server.http.delete(f"/v1/ads/{quote(MARKUP, safe='')}")


def test_an_upload_key_uploads_and_is_told_why_it_cannot_rank(page, server, shared_shop):
    connect(page, shared_shop.workspace().keys.create("upload", "console")[1])
    expect(page.locator("#score-status")).to_contain_text("scope score")
    expect(page.get_by_role("button", name="Rank")).to_be_disabled()
    upload(page, "console-own", "PNG", picture=b"<svg/>")
    page.get_by_label("Features, as JSON").fill('{"price": 4}')
    upload(page, "console-own")
    expect(page.locator("#similar")).to_have_text("None.")
    assert server.http.get("/v1/ads/console-own").json()["features"] == {"price": 4}
    server.http.delete("/v1/ads/console-own")


def test_a_score_key_ranks_and_is_told_why_it_cannot_upload(page, shared_shop):
    connect(page, shared_shop.workspace().keys.create("score")[1])
    expect(page.locator("#upload-status")).to_contain_text("scope upload")
    page.get_by_label("Candidate's ad ID").fill("stranger")
    press(page, "Rank")
    expect(page.locator("#score-status")).to_contain_text("scored as new: stranger")
    expect(page.locator("#ranks tbody tr")).to_have_count(1)
